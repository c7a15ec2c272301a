"""Bad input is found while planning, before any job starts."""

import shutil

import numpy as np
import pytest
import shapely
import yaml
from runs import DATASET, append
from support import corners, random_boxes, table, utm, write_layer, write_raster

from obbstack import InputError
from obbstack.config_file import load_config
from obbstack.demo import draw_dataset
from obbstack.formats import parquet
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.sources import find_images
from obbstack.formats.writing import write
from obbstack.workflow.launching import plan_from
from obbstack.workflow.scene_lists import read_scenes

MEMBERS = "members:\n  a: {model: bbavectors, size: small}\n"
GOOD = yaml.safe_dump({"dataset": DATASET}) + MEMBERS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    draw_dataset(tmp_path / "data", 14, 3, 3, 96)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def plan(folder, text=GOOD):
    (folder / "c.yaml").write_text(text)
    return plan_from(folder / "c.yaml", folder / "run")[0]


def scenes_of(made):
    return {
        split: read_scenes(made.data.folder / f"{split}.json", own.root)
        for split, own in made.data.splits.items()
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("members:", "membrs:", "line 8: membrs: unknown key. Did you mean 'members'?"),
        (
            "size: small",
            "size: small, epoch: 3",
            "line 9: members.a.epoch: unknown key for bbavectors. Did you mean 'epochs'?",
        ),
        (
            "size: small",
            "size: smal",
            "members.a.size: unknown value 'smal'. Did you mean 'small'?",
        ),
        (
            "size: small",
            "epochs: 0",
            "members.a.epochs: Input should be greater than or equal to 1",
        ),
        ("size: small", "learning_rate: .nan", "members.a.learning_rate: Input should be"),
        ("size: small", "proposals: 9", "unknown key for bbavectors"),
        ("size: small", "tile: 64, overlap: 64", "line 9: members.a.overlap: must be under"),
        ("size: small", "pretrained: none.safetensors", "none.safetensors does not exist"),
        (
            "bbavectors",
            "bbavector",
            "members.a.model: unknown model 'bbavector'. Did you mean 'bbavectors'?",
        ),
        ("bbavectors", "'nowhere:Net'", "cannot import 'nowhere'"),
        ("data/images", "data/pictures", "line 2: dataset.images: "),
        ("  a: {", "  ../a: {", "a name has letters"),
        (MEMBERS, MEMBERS + "  a: {model: redet}\n", "line 10: 'a' is given twice"),
        (MEMBERS, MEMBERS + "ensemble: {method: stacking}\n", "Did you mean 'obbstacking'?"),
        (MEMBERS, MEMBERS + "\tb: 1\n", "line 10: not valid YAML"),
        ("  images:", "  classes: ship\n  images:", "unknown class 'plane'"),
        (
            "splits/val.txt",
            "splits/train.txt",
            "train.txt, line 1: scene 'train000' is in both train and val",
        ),
        (GOOD, "", "expected keys and values"),
    ],
)
def test_a_bad_config_gets_one_message(folder, cli, old, new, message):
    (folder / "c.yaml").write_text(GOOD.replace(old, new))
    said = cli("run", "c.yaml", "--out", "run", fails=True)
    assert message in said.splitlines()[-1]
    assert not (folder / "run/logs").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda d: (d / "labelTxt/test001.txt").write_text("\n1 2 3 ship\n"),
            r"test001\.txt, line 2: expected",
        ),
        (
            lambda d: (d / "images/test001.png").write_bytes(
                (d / "images/test001.png").read_bytes()[:9000]
            ),
            r"test001\.png: unreadable",
        ),
        (
            lambda d: (d / "images/val001.png").unlink(),
            r"val\.txt, line 2: scene 'val001' has no image",
        ),
        (
            lambda d: (d / "labelTxt/val001.txt").unlink(),
            r"val\.txt, line 2: scene 'val001' has no label file",
        ),
        (
            lambda d: append(d / "splits/test.txt", "train003.png\n"),
            r"test\.txt, line 4: scene 'train003' is in both",
        ),
    ],
)
def test_bad_data_is_found_even_after_a_good_plan(folder, damage, message):
    plan(folder)
    damage(folder / "data")
    with pytest.raises(InputError, match=message):
        plan(folder)


def test_a_mistyped_out_overwrites_nothing(folder, cli):
    (folder / "c.yaml").write_text(GOOD)
    (folder / "data/report.html").write_text("my thesis")
    assert "would overwrite its report.html" in cli("run", "c.yaml", "--out", "data", fails=True)
    assert not (folder / "data/store").exists()


def test_yaml_numbers_and_swin_get_what_users_mean(folder):
    member = plan(
        folder,
        GOOD.replace(
            "bbavectors, size: small",
            "oriented_rcnn, backbone: swin, learning_rate: 1e-3, scales: 0.5",
        ),
    ).trained["a"]
    chosen = {
        key: member.settings[key]
        for key in ("learning_rate", "scales", "optimizer", "frozen_stages", "tile")
    }
    assert chosen == {
        "learning_rate": 0.001,
        "scales": (0.5,),
        "optimizer": "adamw",
        "frozen_stages": 0,
        "tile": 64,
    }


def test_scale_and_tile_follow_the_objects(folder):
    for file in (folder / "data/labelTxt").iterdir():
        file.write_text("0 0 90 0 90 36 0 36 ship 0\n")
    assert {key: plan(folder).trained["a"].settings[key] for key in ("scales", "tile")} == {
        "scales": (0.25,),
        "tile": 64,
    }


def test_missing_splits_are_made_with_copies_on_one_side_and_every_class_in_every_part(folder):
    for k in range(5):
        for kind, suffix in (("images", "png"), ("labelTxt", "txt")):
            shutil.copy(
                folder / f"data/{kind}/train000.{suffix}", folder / f"data/{kind}/copy{k}.{suffix}"
            )
    made = plan(folder, "dataset: {images: data/images, labels: data/labelTxt}\n" + MEMBERS)
    splits = scenes_of(made)
    assert sorted(name for each in splits.values() for name in each) == sorted(
        find_images(folder / "data/images")
    )
    assert (
        sum(any(name.startswith(("copy", "train000")) for name in each) for each in splits.values())
        == 1
    )
    assert all(
        parquet.load(made.data.folder / f"{split}.parquet").classes == ("plane", "ship")
        for split in splits
    )


def test_few_overlapping_rasters_are_split_into_separate_ground_within_the_labelled_area(folder):
    (folder / "geo").mkdir()
    for name, x, size in (("west", 0, 1.0), ("east", 600, 0.5)):
        write_raster(
            folder / f"geo/{name}.tif",
            np.full((int(1000 / size),) * 2, 500, np.uint16),
            **utm(500000 + x, size=size),
        )
    boxes = random_boxes(np.random.default_rng(0), 400, 1000) * [1.6, -1, 0.3, 0.3, 1] + [
        500000,
        5400000,
        0,
        0,
        0,
    ]
    write_layer(
        folder / "l.gpkg", shapely.polygons(corners(*boxes)), kind=["ship"] * 390 + ["rare"] * 10
    )
    write_layer(folder / "area.gpkg", [labelled := shapely.box(500000, 5399200, 501600, 5400000)])
    made = plan(
        folder, "dataset: {images: geo, labels: l.gpkg, area: area.gpkg, resolution: 1}\n" + MEMBERS
    )
    ground = {}
    for split, scenes in scenes_of(made).items():
        assert all(
            scene.zoom == (0.5 if scene.part_of == "east" else 1) for scene in scenes.values()
        )
        ground[split] = shapely.union_all(
            [
                shapely.transform(
                    shapely.from_wkt(s.area),
                    lambda xy, s=s: xy * [s.zoom, -s.zoom] + [500000 + 600 * (s.zoom < 1), 5400000],
                )
                for s in scenes.values()
            ]
        )
        assert labelled.buffer(0.1).covers(ground[split])
        assert parquet.load(made.data.folder / f"{split}.parquet").classes == ("rare", "ship")
    assert (
        min(
            ground["train"].distance(ground["val"]),
            ground["train"].distance(ground["test"]),
            ground["val"].distance(ground["test"]),
        )
        > 20
    )


@pytest.mark.parametrize("layout", ["dota", "yolo", "fair1m"])
def test_init_finds_the_data_and_check_describes_it(folder, cli, layout):
    images, labels = find_images(folder / "data/images"), read(folder / "data/labelTxt")
    if layout != "dota":
        for split in ("train", "val", "test"):
            names, place = (
                [name for name in images if name.startswith(split)],
                folder / layout / split,
            )
            (place / "images").mkdir(parents=True)
            # FAIR1M numbers each split's images from zero.
            own = {str(k) if layout == "fair1m" else name: name for k, name in enumerate(names)}
            copies = {
                new: shutil.copy(images[old], place / f"images/{new}.png")
                for new, old in own.items()
            }
            write(
                labels.recode(names).rename(scenes=list(own)),
                place / "labels",
                Options(format=layout, images=copies),
            )
        if layout == "yolo":
            (folder / "yolo/data.yaml").write_text(
                "train: ../train/images\nval: val/images\ntest: test/images\nnames: [plane, ship]\n"
            )
    cli("init", "data" if layout == "dota" else layout)
    assert list(load_config(folder / "config.yaml").members) == ["centre", "rcnn"]
    said = cli("check", "config.yaml")
    counts = {line.split()[0]: line.split()[1:4] for line in said.splitlines()[1:4]}
    assert counts["scenes"] == ["14", "3", "3"]
    assert sum(map(int, counts["ship"] + counts["plane"])) == len(labels)
    assert (folder / "config.tiles.png").exists()
    assert "exists already" in cli("init", "data", fails=True)


def test_check_names_what_is_wrong(folder, cli):
    (folder / "c.yaml").write_text(GOOD)
    append(
        folder / "data/labelTxt/train002.txt",
        "500 0 540 0 540 9 500 9 ship 0\n" + "0 0 40 0 40 1 0 1 ship 0\n" * 2,
    )
    shutil.copy(folder / "data/images/train001.png", folder / "data/images/test002.png")
    said = cli("check", "c.yaml")
    for fault in (
        "1 labels lie off their image, in train002",
        "2 labels are slivers",
        "1 labels repeat",
        "train001 (train) and test002 (test)",
    ):
        assert fault in said


def test_an_imported_member_is_checked_before_training(folder):
    write(table([[5, 5, 9, 9, 0]], 0.5, scene="elsewhere"), folder / "b.csv")
    with pytest.raises(InputError, match=r"member b: none of its scenes \(elsewhere\)"):
        plan(folder, GOOD + "  b: {detections: {val: b.csv, test: b.csv}}\n")
