import zipfile
from dataclasses import replace

import numpy as np
import pytest
from support import corners, random_boxes, rows_of, table

from obbstack import InputError
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.writing import write

BOX = "10 10 50 10 50 30 10 30"
TURNED = [100, 50, 40, 10, 30]
SCENES = ["port__2021", "site.v1.2", "0007", "7", "quai nord é", "=1+1"]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("target", "chosen", "scored"),
    [
        (target, chosen, scored)
        for scored in (False, True)
        for target, chosen in [
            ("x.parquet", None),
            ("x.csv", None),
            ("x.json", None),
            ("x", "dota"),
            ("x", "fair1m"),
            ("x.zip", "fair1m"),
            ("x", "yolo"),
        ]
    ]
    + [("x", "dior", False), ("x", "labelme", False), ("x.zip", "dota", False)],
)
def test_what_is_written_reads_back_the_same(tmp_path, seed, target, chosen, scored):
    rng = np.random.default_rng(seed)
    points = corners(*random_boxes(rng, 30, 10 ** (seed + 2))) + rng.normal(0, 0.5, (30, 4, 2))
    label, hard = (
        rng.choice(["Dry Cargo Ship", "a<b>&", "-péniche", "7"], 30),
        (rng.random(30) < 0.3) & (chosen != "yolo"),
    )
    boxes = table(
        points,
        rng.random(30) if scored else None,
        label,
        rng.choice(SCENES, 30),
        hard,
        scenes=["empty"],
    )
    options = Options(image_size=(10 ** (seed + 2),) * 2)
    write(boxes, tmp_path / target, replace(options, format=chosen))
    found = read(tmp_path / target, None, options)
    assert rows_of(found) == rows_of(boxes)
    assert "empty" in found.scenes or (chosen == "dota" and scored)


def test_names_cannot_become_paths_or_formulas(tmp_path):
    for bad in ({"scene": "../up"}, {"label": "a/../../up", "score": 0.5}, {"label": "a\nb"}):
        with pytest.raises(InputError, match="rename that scene or class"):
            write(table([TURNED], **bad), tmp_path / "deep/out")
    assert [path.name for path in tmp_path.rglob("*")] == ["deep"]
    write(table([TURNED], scene="=cmd()", label="@x"), tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1].startswith("'=cmd(),'@x,")


def test_a_folder_is_replaced_only_if_we_wrote_all_of_it(tmp_path):
    write(table([TURNED], 0.5, "old"), tmp_path / "out")
    write(table([TURNED], 0.5, "new"), tmp_path / "out")
    assert read(tmp_path / "out").classes == ("new",)
    (tmp_path / "out/notes.md").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.md"):
        write(table([TURNED], 0.5), tmp_path / "out")


def test_submissions_are_complete_and_laid_out_as_the_servers_want(tmp_path):
    boxes = table(
        [[30, 20, 40, 20, 0]],
        0.123456789,
        scene="P1",
        scenes=["P2"],
        classes=["plane"],
        listed=True,
    )
    with pytest.raises(InputError, match=r"never processed: P3, P4$"):
        write(boxes, tmp_path / "a.zip", scenes=["P1", "P2", "P3", "P4"])
    write(boxes, tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert {name: archive.read(name).decode() for name in archive.namelist()} == {
            "Task1_plane.txt": "",
            "Task1_ship.txt": f"P1 0.123456789 {BOX}\n",
        }
    write(
        boxes.rename(classes=["a220", "dry_cargo_ship"]),
        tmp_path / "b.zip",
        Options(format="fair1m"),
    )
    with zipfile.ZipFile(tmp_path / "b.zip") as archive:
        assert archive.namelist() == ["test/P1.xml", "test/P2.xml"]
        text = archive.read("test/P1.xml").decode()
    assert ("<name>Dry Cargo Ship</name>" in text, text.count("<point>")) == (True, 5)


def test_fusing_never_passes_an_unseen_scene_for_an_empty_one(cli, tmp_path):
    write(table([TURNED], 0.5, scene="P1", listed=True), tmp_path / "a.parquet")
    (tmp_path / "test.txt").write_text("P1\nP2\n")
    command = [
        "fuse",
        "--method",
        "nms",
        "--member",
        f"a={tmp_path / 'a.parquet'}",
        "--scenes",
        tmp_path / "test.txt",
    ]
    assert "never processed: P2" in cli(*command, "-o", tmp_path / "out.zip", fails=True)
