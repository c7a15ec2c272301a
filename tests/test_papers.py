"""Each paper's config, on a generated miniature in its benchmark's own layout."""

import json
import re
import zipfile

import numpy as np
import pytest
import yaml
from runs import REPOSITORY, Project
from support import table

from obbstack import InputError
from obbstack.benchmarks import locate
from obbstack.config import Trained
from obbstack.config_file import load_config
from obbstack.demo import draw_scene
from obbstack.formats.options import Options
from obbstack.formats.writing import write
from obbstack.geometry.rectangles import to_rectangles
from obbstack.workflow.launching import plan_from

LAYOUTS = {  # images, labels, their format, the split lists, and the names of the two classes
    "dota-1.0": (
        "{}/images/part1/images/P{}.png",
        "{}/labelTxt-v1.0/labelTxt",
        "dota",
        None,
        ("plane", "ship"),
    ),
    "dota-1.5": (
        "{}/images/P{}.png",
        "{0}/labelTxt-v1.5/DOTA-v1.5_{0}",
        "dota",
        None,
        ("plane", "container-crane"),
    ),
    "dota-2.0": (
        "{}/images/P{}.png",
        "{0}/labelTxt-v2.0/DOTA-v2.0_{0}",
        "dota",
        None,
        ("helipad", "ship"),
    ),
    "fair1m": (
        "{}/part1/images/{}.tif",
        "{}/part1/labelXml",
        "fair1m",
        None,
        ("A220", "Dry Cargo Ship"),
    ),
    "hrsc2016": (
        "HRSC2016/FullDataSet/AllImages/1{1}.bmp",
        "HRSC2016/FullDataSet/Annotations",
        "hrsc",
        "HRSC2016/ImageSets",
        ("ship",) * 2,
    ),
    "dior-r": (
        "JPEGImages-trainval/{1}.jpg",
        "Annotations/Oriented Bounding Boxes",
        "dior",
        "ImageSets/Main",
        ("airplane", "ship"),
    ),
}
FAMILIES = [
    "obbstacking-dota",
    "obbstacking-(fair1m|weights)",
    "bbavectors-dota",
    "bbavectors-hrsc",
]
PAPERS = sorted(path.stem for path in (REPOSITORY / "config/papers").glob("*.yaml"))


def write_hrsc(labels, folder):
    folder.mkdir(parents=True)
    for scene, held in labels.by_scene():
        fields = [
            zip(("cx", "cy", "w", "h", "ang"), row, strict=True)
            for row in to_rectangles(held.corners)
        ]
        ships = "".join(
            f"<HRSC_Object>{''.join(f'<mbox_{k}>{x}</mbox_{k}>' for k, x in row)}</HRSC_Object>"
            for row in fields
        )
        (folder / f"{scene}.xml").write_text(
            f"<HRSC_Image><HRSC_Objects>{ships}</HRSC_Objects></HRSC_Image>"
        )


def miniature(benchmark, root):
    images, labels, kind, lists, classes = LAYOUTS[benchmark]
    rows = {}
    for number, split in enumerate(("train", "val", "test")):
        for k in range(2):
            image, objects = draw_scene(np.random.default_rng([number, k]), 128)
            path = root / images.format(split, k if benchmark == "fair1m" else 10 * number + k)
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
            rows.setdefault(labels.format(split), []).extend(
                (c, classes[name == "ship"], path.stem) for name, c in objects
            )
            if lists:
                (root / lists).mkdir(parents=True, exist_ok=True)
                with (root / lists / f"{split}.txt").open("a") as listing:
                    print(path.stem, file=listing)
    for folder, held in rows.items():
        corners, label, scene = zip(*held, strict=True)
        boxes = table(np.array(corners), None, label, scene)
        if kind == "hrsc":
            write_hrsc(boxes, root / folder)
        elif not folder.startswith("test"):
            write(boxes, root / folder, Options(format=kind))


@pytest.mark.parametrize("benchmark", LAYOUTS)
def test_a_benchmark_is_read_as_downloaded_and_its_size_is_checked(benchmark, tmp_path):
    miniature(benchmark, tmp_path / "download")
    if benchmark == "dota-1.5":  # beside the older labels, which must not be read
        write(
            table([[9, 9, 9, 9, 0]], scene="P0"), tmp_path / "download/train/labelTxt-v1.0/labelTxt"
        )
    config = {
        "dataset": {"benchmark": benchmark, "root": "download"},
        "members": {"a": {"model": "rtmdet"}},
    }
    (file := tmp_path / "c.yaml").write_text(json.dumps(config))
    with pytest.raises(InputError, match="train scenes, but 2 were found"):
        plan_from(file, tmp_path / "run")
    config["dataset"]["partial"] = True
    file.write_text(json.dumps(config))
    splits = plan_from(file, tmp_path / "run")[0].data.splits
    assert [(each.scenes, each.objects > 1) for each in splits.values()] == [
        (2, True),
        (2, True),
        (2, bool(LAYOUTS[benchmark][3])),
    ]


def shrunk(paper, project):
    """Extend a paper's config, changing only sizes and lengths, and fetching no weights."""
    benchmark = "hrsc2016" if "hrsc" in paper else "dota-1.0" if "dota" in paper else "fair1m"
    if not (project.folder / benchmark).exists():
        miniature(benchmark, project.folder / benchmark)
    project.config = {
        "extends": paper,
        "dataset": {"root": benchmark, "partial": True},
        "device": "cpu",
        "members": {},
    }
    project.command()
    for name, member in load_config(project.folder / "config.yaml").members.items():
        own = {
            "size": "small",
            "pretrained": False,
            "views": 1,
            "tile": 96,
            "overlap": 0,
            "crop": 64,
            "epochs": 1,
            "batch": 4,
        }
        own["align_to_labels"] = False
        if name == "swin18":
            own |= {"epochs": 3, "keep_epochs": [1, 2], "batch": 16}
        project.config["members"][name] = (
            own if isinstance(member, Trained) else {"epoch": 1 + (name == "swin16")}
        )


def table_of(project):
    header, *rows = json.loads((project.out / "results.json").read_text())["paper"]["table"]
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


@pytest.mark.parametrize("paper", PAPERS)
def test_a_paper_config_plans_at_full_size(paper, tmp_path):
    project = Project(tmp_path)
    shrunk(paper, project)
    del project.config["members"]
    project.command()
    plan = plan_from(tmp_path / "config.yaml", project.out)[0]
    assert set(plan.paper.rows) <= set(plan.rows)
    assert {member.size for member in plan.trained.values()} == {"paper"}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_paper_configs_run_to_their_tables_and_share_their_trainings(family, tmp_path):
    project = Project(tmp_path).create()
    for paper in (paper for paper in PAPERS if re.match(family, paper)):
        shrunk(paper, project)
        said, rows = project.run().stdout, table_of(project)
        published = yaml.safe_load((REPOSITORY / f"config/papers/{paper}.yaml").read_text())[
            "paper"
        ]
        assert published["title"] in said
        assert set(rows) >= {name for name, figures in published["rows"].items() if figures}
    trainings = {
        folder.name: len(list(folder.iterdir())) for folder in project.out.glob("store/weights/*")
    }
    assert set(trainings.values()) == {2 if "dota" in family else 1}
    if "hrsc" in family:
        assert (rows["rh"]["AP50, paper"], float(rows["rh"]["FPS, ours"]) > 0) == ("88.60", True)
        return
    with zipfile.ZipFile(project.out / "submissions/obbstacking.zip") as archive:
        assert len(archive.namelist()) == (15 if "dota" in family else 2)
    if family == "bbavectors-dota":
        assert rows["rh"]["AP50, ours"].endswith("(val)")
        (tmp_path / "scores.yaml").write_text("rh: 0.7188\n")
        project.config["paper"] = {"scores": "scores.yaml"}
        project.run()
        assert table_of(project)["rh"] == {"AP50, paper": "72.32", "AP50, ours": "71.88"}


def test_dota_labels_that_could_be_upright_are_refused_in_plain_words(tmp_path):
    for split in ("train", "val", "test"):
        (tmp_path / split / "images").mkdir(parents=True)
        (tmp_path / split / "labelTxt-v1.0/Task2_gt").mkdir(parents=True)
        (tmp_path / split / "labelTxt-v1.0/P0.txt").touch()
    with pytest.raises(InputError, match=r"nothing like train/labelTxt, which .* Unpack each"):
        locate("dota-1.0", tmp_path)
