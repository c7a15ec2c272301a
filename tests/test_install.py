"""The product away from its checkout: as a wheel, as a module, and on a cluster."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest
import yaml
from runs import PRODUCT, REPOSITORY, TOY, Project

from obbstack.formats import parquet

DEMO = yaml.safe_load((REPOSITORY / "config/demo.yaml").read_text())["members"]


def build(checkout, out, *options):
    command = [sys.executable, "-m", "build", "--no-isolation", *options, "-o", out, checkout]
    subprocess.run(command, check=True, capture_output=True)


def test_a_source_archive_leaves_out_a_users_own_files(tmp_path):
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, tmp_path)
    for name in ("src/obbstack/__init__.py", "survey/images/0.tif", "run/run.json", "config.yaml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    build(tmp_path, tmp_path / "dist", "--sdist")
    with tarfile.open(*tmp_path.glob("dist/*.tar.gz")) as archive:
        packed = {name.split("/")[1] for name in archive.getnames()}
    assert packed == {"pyproject.toml", "README.md", "LICENSE", ".gitignore", "PKG-INFO", "src"}


def test_a_wheel_holds_the_whole_workflow_and_runs_it_from_any_directory(tmp_path):
    build(REPOSITORY, tmp_path / "dist")
    project = Project(tmp_path / "my project").create()
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        project.code / "src",
    ]
    subprocess.run([*install, *tmp_path.glob("dist/*.whl")], check=True, capture_output=True)
    project.config["members"] = {"a": TOY}
    (tmp_path / "my env").symlink_to(sys.prefix)
    project.python = str(tmp_path / "my env" / os.path.relpath(sys.executable, sys.prefix))
    project.run("--until", "tile_scenes", NUMBA_DISABLE_JIT="1")  # or this copy compiles anew
    assert len(list(project.out.glob("store/**/*.pixels"))) == 3
    where = [sys.executable, "-c", "from obbstack.workflow import ROOT; print(ROOT)"]
    assert subprocess.check_output(where, env=project.env, text=True).strip() == str(
        project.code / "src/obbstack"
    )
    for name in PRODUCT:
        for file in [REPOSITORY / name, *(REPOSITORY / name).rglob("*")]:
            if file.is_file() and "__pycache__" not in file.parts:
                home = project.code if name == "src" else project.code / "src/obbstack"
                assert (home / file.relative_to(REPOSITORY)).read_bytes() == file.read_bytes()


def test_the_workflow_works_as_a_module_under_a_prefix(tmp_path):
    project = Project(tmp_path).create()
    rcnn = DEMO["rcnn"] | {"epochs": 1, "views": 1, "align_to_labels": False}
    project.config |= {"members": {"rcnn": rcnn}, "retrain_with_val": True}
    (tmp_path / "outer.yaml").write_text(yaml.safe_dump({"boxes": project.config}))
    (tmp_path / "Snakefile").write_text(
        'from obbstack.workflow import ROOT\nconfigfile: "outer.yaml"\n'
        'module boxes:\n    snakefile: str(ROOT / "Snakefile")\n'
        '    config: config["boxes"]\n    prefix: "boxes"\n'
        "use rule * from boxes as boxes_*\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "snakemake", "-c1"],
        cwd=tmp_path,
        env=project.env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "boxes/report.html").exists()
    found = [parquet.load(tmp_path / f"boxes/members/rcnn/{s}.parquet") for s in ("val", "test")]
    assert [len(boxes.trained_on) for boxes in found] == [8, 8 + 6]


def test_pins_hold_no_addresses_and_the_conda_environment_has_what_rules_import():
    assert not re.search(r"://|@", (REPOSITORY / "requirements.txt").read_text())
    wanted = set(
        tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    listed = yaml.safe_load((REPOSITORY / "envs/obbstack.yaml").read_text())["dependencies"][-1][
        "pip"
    ]
    assert set(listed) == {name for name in wanted if not name.startswith("snakemake")}


@pytest.mark.skipif(
    "OBBSTACK_TEST_SLURM" not in os.environ, reason="needs the test cluster that .ci/slurm starts"
)
def test_a_run_finishes_on_slurm_and_a_cancelled_training_resumes(tmp_path):
    inside = os.environ["OBBSTACK_TEST_SLURM"].split()
    project = Project(tmp_path).create()
    project.config["members"] = {"centre": DEMO["centre"] | {"epochs": 40}}
    project.config["resources"] = {"threads": 1, "mem_mb": 2000}
    polling = [
        "--slurm-status-command",
        "squeue",
        "--slurm-init-seconds-before-status-checks",
        "1",
        "--seconds-between-status-checks",
        "1",
    ]
    command = project.command("--profile", "slurm", *polling, "--set-threads", "tile_scenes=1")
    process = subprocess.Popen(
        [*inside, *command], env=project.env, stderr=subprocess.PIPE, text=True
    )

    def slurm(*words):
        return subprocess.run([*inside, *words], check=True, capture_output=True, text=True).stdout

    next(line for line in process.stderr if line.startswith("train_member centre: 8 tiles"))
    (tmp_path / "config.yaml").write_text("edited: [while the run is live")
    slurm(
        "scancel",
        re.search(r"(\d+) rule_train_member_wildcards_centre", slurm("squeue", "-o", "%i %k"))[1],
    )
    said = process.communicate(timeout=900)[1]
    assert process.returncode == 0, said
    assert "train_member centre: resuming from step" in said
    jobs = [
        job
        for job in slurm("scontrol", "-o", "show", "jobs").splitlines()
        if str(project.out) in job
    ]
    asked = {
        (
            re.search(r"Comment=rule_(\w+?)(_wildcards|\s)", job)[1],
            "gres:gpu" in job or "gres/gpu" in job,
        )
        for job in jobs
    }
    assert {rule for rule, gpu in asked if gpu} == {"train_member", "align_member", "detect_tiles"}
    # Jobs that only copy a file would wait longer in the queue than they work.
    assert {rule for rule, gpu in asked if not gpu} == {
        "tile_scenes",
        "merge_tiles",
        "fit_ensemble",
        "fuse_test",
        "bundle_run",
        "evaluate_run",
        "write_report",
    }
