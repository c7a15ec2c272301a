"""Reruns are exact: each change causes just these jobs."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from runs import TOY, Project, append

pytestmark = pytest.mark.xdist_group("reruns")
AFTER_TEST = {"fuse_test", "evaluate_run", "write_report"}
AFTER_VAL = AFTER_TEST | {"fit_ensemble", "bundle_run"}
A_LABEL = "10 10 40 10 40 20 10 20 ship 0\n"


def merging(*members):
    return {f"merge_tiles {m} {split}" for m in members for split in ("val", "test")} | AFTER_VAL


def detecting(*members):
    jobs = {f"detect_tiles {m} {split}" for m in members for split in ("val", "test")}
    return jobs | merging(*members) | ({"align_member b"} if "b" in members else set())


def training(*members):
    return {f"train_member {m}" for m in members} | detecting(*members)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("finished")).create(own_code=True)
    project.config["members"]["b"] = TOY | {
        "model": "bbavectors",
        "backbone": "resnet10t",
        "epochs": 1,
        "align_to_labels": True,
    }
    project.run()
    return project


@pytest.fixture
def project(finished, tmp_path):
    """A copy of the finished run, its data and the code, with new paths and new dates."""
    shutil.copytree(finished.folder, tmp_path / "copy")
    copy = Project(tmp_path / "copy")
    copy.config["members"]["b"] = dict(finished.config["members"]["b"])
    return copy


def test_moving_touching_reordering_and_resources_rerun_nothing(project):
    for k, file in enumerate(sorted(project.folder.rglob("*"), reverse=True)):
        if (
            ".snakemake" not in file.parts
            and "__pycache__" not in file.parts
            and "src" not in file.parts
        ):
            os.utime(file, (time.time() - 500 + k,) * 2)
    project.config["members"] = {
        name: dict(reversed(own.items()))
        for name, own in reversed(project.config["members"].items())
    }
    project.config["resources"] = {"mem_mb": 999, "threads": 2}
    label = project.folder / "data/labelTxt/train000.txt"
    label.write_bytes(label.read_bytes().replace(b"\n", b"\r\n"))
    assert project.jobs() == set()


@pytest.mark.parametrize(
    ("change", "jobs", "reason"),
    [
        ({"epochs": 3}, training("a"), "member a: epochs 2 -> 3; trains again"),
        ({"views": 2}, detecting("a"), "member a: views 1 -> 2; keeps its weights"),
        ({"merge_iou": 0.3}, merging("a"), "member a: merge_iou 0.4 -> 0.3; reuses its detections"),
    ],
)
def test_a_members_setting_reruns_what_it_touches(project, change, jobs, reason):
    project.config["members"]["a"] |= change
    assert project.jobs() == jobs
    assert reason in project.said


@pytest.mark.parametrize(
    ("file", "jobs"),
    [
        ("obbstack/detectors/bbavectors.py", training("b")),
        ("toy.py", training("a")),
        ("obbstack/training/inference.py", detecting("a", "b")),
        ("obbstack/ensemble/context.py", AFTER_VAL),
        ("obbstack/detectors/rtmdet.py", set()),
        ("obbstack/detectors/equivariant.py", set()),
    ],
)
def test_a_source_file_reruns_what_uses_it(project, file, jobs):
    append(project.code / "src" / file, "EDITED = True\n")
    assert project.jobs() == jobs


def test_adding_or_dropping_a_member_leaves_the_others_alone(project):
    project.config["members"]["c"] = TOY | {"seed": 5}
    assert project.jobs() == training("c")
    del project.config["members"]["c"], project.config["members"]["a"]
    assert project.jobs() == AFTER_VAL


def test_the_fusion_method_trains_nothing(project):
    project.config["ensemble"] = {"method": "wbf"}
    assert project.jobs() == AFTER_VAL
    assert "ensemble: method auto -> wbf" in project.said


@pytest.mark.parametrize(
    ("split", "jobs"),
    [
        ("train", training("a", "b") | {"tile_scenes train"}),
        ("val", AFTER_VAL),
        ("test", AFTER_TEST - {"fuse_test"}),
    ],
)
def test_one_label_reruns_what_read_it(project, split, jobs):
    file = project.folder / f"data/labelTxt/{split}001.txt"
    before = file.stat()
    file.write_text(file.read_text().replace(" 0\n", " 1\n", 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.jobs() == jobs | {f"index_labels {split}"}


def test_a_new_test_scene_trains_nothing(project):
    data = project.folder / "data"
    shutil.copy(data / "images/test000.png", data / "images/new.png")
    append(data / "labelTxt/new.txt", A_LABEL)
    append(data / "splits/test.txt", "new\n")
    steps = [
        "index_scenes",
        "index_labels",
        "tile_scenes",
        *(f"{rule} {m}" for m in "ab" for rule in ("detect_tiles", "merge_tiles")),
    ]
    assert project.jobs() == {f"{step} test" for step in steps} | AFTER_TEST


def test_going_back_reuses_training_until_it_is_cleaned(project, finished, cli):
    project.config["members"]["a"]["epochs"] = 3
    project.run()
    assert project.detections() != finished.detections()
    project.config["members"]["a"]["epochs"] = 2
    assert project.jobs() == merging("a")
    assert "store/weights/a/" in cli("clean", project.out)
    assert project.jobs() == training("a")
    project.config["members"]["a"]["epochs"] = 3
    assert project.jobs() == set()


def test_a_copy_without_snakemakes_notes_trains_nothing_and_trusts_nothing(project):
    shutil.rmtree(project.out / ".snakemake")
    assert project.jobs() == merging("a", "b")


def test_plain_snakemake_agrees_and_reports_bad_input_without_a_traceback(project):
    def snakemake():
        project.command()
        command = [
            sys.executable,
            "-m",
            "snakemake",
            "-n",
            "--configfile",
            "../config.yaml",
            "-d",
            project.out,
        ]
        done = subprocess.run(
            command, cwd=project.code, env=project.env, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    assert "Nothing to be done" in snakemake()
    project.config["members"]["a"]["epoch"] = 3
    said = snakemake()
    assert "config.yaml, line 16: members.a.epoch: unknown key" in said
    assert "Traceback" not in said
