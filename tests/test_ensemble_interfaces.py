import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from support import (
    random_boxes,
    table,
    world,
)

import obbstack
from obbstack import InputError
from obbstack.ensemble.selection import METHODS
from obbstack.formats.writing import write


@pytest.fixture
def files(tmp_path):
    labels, members = world(0, scenes=15, **{"a_1": {}, "b": {"grow": 1.2}})
    write(labels, tmp_path / "labels")
    write(members["a_1"], tmp_path / "a")
    write(members["b"], tmp_path / "b.parquet")
    return [
        "--labels",
        tmp_path / "labels",
        "--member",
        f"a_1={tmp_path / 'a'}",
        "--member",
        f"+b={tmp_path / 'b.parquet'}",
    ]


def test_compare_prints_one_table_in_every_form(cli, files):
    result = json.loads(cli("compare", *files, "--json"))
    rows = {row["name"]: row for row in result["rows"]}
    assert list(rows) == ["a_1", "+b", "best member, corrected", *METHODS]
    low, high = rows["context"]["gain_interval"]["ap50_95"]
    assert 0 < low < rows["context"]["gain"]["ap50_95"] < high
    assert result["without"]["a_1"]["ap50"] > 0
    sheet = list(csv.DictReader(io.StringIO(cli("compare", *files, "--csv"))))
    assert float(sheet[0]["ap50_area"]) == rows["a_1"]["mean"]["ap50"]["area"]
    assert sheet[3]["name"] == "'+b"
    assert r"a\_1 & " in cli("compare", *files, "--latex")


def test_commands_fit_fuse_and_refuse_to_overwrite_their_inputs(cli, files, tmp_path):
    model, out = tmp_path / "model.json", tmp_path / "fused.csv"
    assert "Chose context" in cli("fit", *files, "-o", model)
    cli("fuse", "--model", model, *files[2:], "-o", out)
    assert set(obbstack.read(out).votes) == {"a_1", "+b", "a_1++b"}
    assert "is an input" in cli(
        "fuse", "--model", model, *files[2:], "-o", tmp_path / "b.parquet", fails=True
    )
    assert "Did you mean" in cli("fit", *files, "--method", "contxt", "-o", model, fails=True)
    model.write_text(model.read_text().replace('"blend"', '"blond"'))
    assert "'blend' is missing" in cli("fuse", "--model", model, *files[2:], "-o", out, fails=True)


def test_library_works_on_frames_without_torch_or_snakemake(files):
    code = """
import sys, obbstack
labels, a = obbstack.read(sys.argv[1]), obbstack.read(sys.argv[2])
members = {"a": a, "b": a.assign(scene=a.scene.astype(str), score=a.score ** 2)}
fused = obbstack.fuse(members, obbstack.fit(labels, members, "obbstacking"))
both, alone = (obbstack.evaluate(labels, boxes).mean["ap50"]["area"] for boxes in (fused, a))
assert abs(both - alone) < 1e-3
assert not {"torch", "snakemake", "rasterio"} & set(sys.modules)
"""
    assert (
        subprocess.run([sys.executable, "-c", code, files[1], files[3].split("=", 1)[1]]).returncode
        == 0
    )


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [("score", 1.5, "score 1.5 is not from 0 to 1"), ("x2", np.nan, "x2 is empty or NaN")],
)
def test_a_bad_frame_names_its_member_and_row(column, value, cause, tmp_path):
    write(table(random_boxes(np.random.default_rng(0), 5), 0.5), tmp_path / "a.parquet")
    frame = obbstack.read(tmp_path / "a.parquet").copy()
    frame.loc[3, column] = value
    with pytest.raises(InputError, match=f"member a, row 3: {cause}"):
        obbstack.fuse({"a": frame}, "nms")
