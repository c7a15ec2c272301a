"""Whole runs: failures, kills, imported members and prediction."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
import zipfile
from dataclasses import replace

import numpy as np
import pyogrio
import pytest
import shapely
from PIL import Image
from runs import TOY, Project
from support import (
    rows_of,
    simulated_labels,
    simulated_member,
    table,
    utm,
    write_layer,
    write_raster,
)

from obbstack.formats import parquet
from obbstack.formats.reading import read
from obbstack.formats.writing import write
from obbstack.workflow.launching import locked


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished")).create()
    project.said = project.run().stdout
    return project


@pytest.mark.xdist_group("runs")
def test_a_run_leaves_its_results_and_says_that_val_was_too_poor_to_fit_on(finished):
    assert len(finished.detections()) == 5
    assert "without a learned model" in finished.said
    members = parquet.load(finished.out / "members/a/test.parquet")
    assert (members.listed, len(members.scenes), len(members.trained_on)) == (True, 4, 8)
    record = json.loads((finished.out / "run.json").read_text())
    assert (record["members"]["b"]["seed"], "torch" in record["versions"]) == (1, True)
    assert (finished.out / "report.html").stat().st_size > 10_000


@pytest.mark.xdist_group("runs")
def test_a_second_run_on_a_live_directory_is_refused(finished):
    with locked(finished.out):
        assert "another run is at work" in finished.run(fails=True).stderr


@pytest.mark.xdist_group("runs")
def test_a_failure_spares_the_others_and_kills_change_nothing(finished, tmp_path):
    project = Project(tmp_path).create()
    said = project.run(fails=True, BLOBS_FAIL="4").stderr
    assert (
        "train_member b failed: RuntimeError: the blobs fell apart\n  log: "
        in said[said.index("did not finish") :]
    )
    assert "Traceback" not in said
    assert (project.out / "members/a/test.parquet").exists()
    for step in ("train_member b: 8 tiles", "detect_tiles b", "fuse_test"):
        process = subprocess.Popen(
            project.command(),
            env=project.env,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        next(line for line in process.stderr if line.startswith(step))
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        time.sleep(0.2)
    project.run()
    assert project.detections() == finished.detections()


@pytest.mark.xdist_group("runs")
def test_a_copied_bundle_predicts_what_the_run_found_and_restarts_by_scene(
    finished, cli, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(finished.code / "src")
    bundle, images = (
        shutil.copytree(finished.out / "bundle", tmp_path / "b"),
        sorted(finished.folder.glob("data/images/test*")),
    )
    cli("predict", bundle, *images, "-o", tmp_path / "all.parquet")
    assert (
        rows_of(parquet.load(tmp_path / "all.parquet"))
        == finished.detections()["ensemble/test.parquet"]
    )
    assert "has no CRS" in cli("predict", bundle, *images, "-o", tmp_path / "map.gpkg", fails=True)

    rasters = [
        write_raster(
            tmp_path / f"{k}.tif", np.asarray(Image.open(images[k])), **utm(500000 + 100 * k)
        )
        for k in range(2)
    ]
    monkeypatch.setattr("obbstack.training.scene_detection.BATCHES_A_PORTION", 0)
    whole = rasters[1].read_bytes()
    rasters[1].write_bytes(whole[: len(whole) // 2])
    assert "1.tif: unreadable" in cli(
        "predict", bundle, *rasters, "-o", tmp_path / "map.gpkg", fails=True
    )
    assert len(list(tmp_path.glob(".map.gpkg.scenes/*"))) == 1
    rasters[1].write_bytes(whole)
    cli("predict", bundle, *rasters, "-o", tmp_path / "map.gpkg", "--keep", "all")
    layer = pyogrio.read_info(tmp_path / "map.gpkg")
    assert layer["features"] == sum(
        row[0] in ("test000", "test001") for row in finished.detections()["ensemble/test.parquet"]
    )
    assert list(layer["fields"]) == [
        "class",
        "probability",
        "votes",
        "length_m",
        "width_m",
        "bearing",
        "scene",
    ]


def test_a_run_of_imported_members_needs_no_images_and_ends_in_submissions(tmp_path):
    project = Project(tmp_path).create()
    for seed, split in enumerate(("val", "test")):
        boxes, labels = simulated_labels(seed, scenes=12)
        labels = labels.rename(scenes=[split + name for name in labels.scenes])
        write(labels, tmp_path / f"{split}-labels")
        for k in range(2):
            write(simulated_member(boxes, labels, 5 * seed + k), tmp_path / f"{split}{k}.zip")
    members = {
        f"m{k}": {"detections": {"val": f"val{k}.zip", "test": f"test{k}.zip"}} for k in range(2)
    }
    project.config = {"dataset": {"labels": {"val": "val-labels"}}, "members": members}
    published = {"m0": {"ap50": 72.32}, "m1": {"ap50": 68.87}}
    project.config["paper"] = {"title": "Table 9", "rows": published, "scores": "scores.yaml"}
    (tmp_path / "scores.yaml").write_text("m0: 0.7188\n")
    said = project.run().stdout
    assert "val, out of fold" in said
    assert re.search(r"Table 9.*\nm0 +72.32 +71.88\nm1 +68.87 +[\d.]+ \(val\)", said, re.S), said
    zips = sorted(file.stem for file in project.out.glob("submissions/*"))
    assert zips == ["ensemble", "m0", "m1", "nms", "obbstacking", "wbf"]
    with zipfile.ZipFile(project.out / "submissions/ensemble.zip") as archive:
        lines = [line for name in archive.namelist() for line in archive.read(name).splitlines()]
    assert len(lines) == len(parquet.load(project.out / "ensemble/test.parquet")) > 200


@pytest.mark.xdist_group("runs")
def test_an_imported_member_stacks_beside_a_trained_one(finished, tmp_path):
    project = Project(shutil.copytree(finished.folder, tmp_path, dirs_exist_ok=True))
    labels = read(tmp_path / "data/labelTxt")
    write(
        replace(labels, corners=labels.corners + 1, columns={"score": np.full(len(labels), 0.8)}),
        tmp_path / "theirs",
    )
    project.config["members"] = {
        "a": TOY,
        "theirs": {"detections": {"val": "theirs", "test": "theirs"}},
    }
    project.config["ensemble"] = {"method": "nms"}
    project.run()
    rows = {
        row["name"]: row["mean"]["ap50"]["area"]
        for row in json.loads((project.out / "results.json").read_text())["rows"]
    }
    assert (rows["theirs"], rows["ensemble"] > 0.5) == (1, True)
    assert json.loads((project.out / "bundle/bundle.json").read_text())["model"]["members"] == ["a"]


def test_default_epochs_count_only_the_tiles_that_are_trained_on(tmp_path):
    project, areas = Project(tmp_path).create(), []
    (project.code / "src/sitecustomize.py").write_text(
        "import obbstack.presets\nobbstack.presets.SMALL_SAMPLES = 200"
    )
    # Of 20 tiles, 4 lie outside the area and 6 are nodata. Half of the others hold a ship.
    pixels, ships = np.full((64, 1280, 3), 90, np.uint8), np.arange(4, 9) * 64 + 32
    pixels[:, 14 * 64 :] = 0
    dataset = {"images": {}, "labels": {}, "area": "area.gpkg"}
    for k, split in enumerate(["train", "val", "test"]):
        (tmp_path / split).mkdir()
        write_raster(tmp_path / split / "s.tif", pixels // (k + 1), nodata=0, **utm(0, 99 * k, 1))
        areas.append(shapely.box(4 * 64 + 1, 99 * k - 64, 1280, 99 * k))
        dataset["images"][split], dataset["labels"][split] = split, "ships.csv"
    write(table([[x, 32, 30, 20, 0] for x in ships]), tmp_path / "ships.csv")
    write_layer(tmp_path / "area.gpkg", areas)
    member = TOY | {"tile": 64, "overlap": 0, "scales": 1, "batch": 5}
    del member["epochs"]
    members = {"all": member, "held": member | {"empty_tiles": False}}
    project.config |= {"dataset": dataset, "members": members}
    project.run("--until", "train_member")
    for name, epochs in {"all": 20, "held": 40}.items():
        (file,) = project.out.glob(f"store/*/{name}/*/training.json")
        about = json.loads(file.read_text())
        assert (about["epochs"], 5 * about["history"][-1]["step"]) == (epochs, 200)
    members["all"] = member | {"epochs": 10}  # what all 20 tiles would give
    assert "train_member all" in project.jobs()
