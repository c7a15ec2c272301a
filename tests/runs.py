"""Starting whole runs, as a user would."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml
from support import rows_of

from obbstack.demo import draw_dataset
from obbstack.formats import parquet

REPOSITORY = Path(__file__).parent.parent
PRODUCT = ("Snakefile", "rules", "workflow_scripts", "config", "envs", "profiles", "src")
TOY = {
    "model": "toy:Blobs",
    "size": "small",
    "pretrained": False,
    "epochs": 2,
    "views": 1,
    "align_to_labels": False,
}
DATASET = {
    "images": "data/images",
    "labels": "data/labelTxt",
    "splits": {s: f"data/splits/{s}.txt" for s in ("train", "val", "test")},
}


class Project:
    python = sys.executable

    def __init__(self, folder):
        self.folder, self.out, self.code = folder, folder / "the run", folder / "code"
        self.config = {
            "dataset": dict(DATASET),
            "members": {"a": dict(TOY), "b": TOY | {"seed": 1, "batch": 4}},
            "device": "cpu",
        }

    def create(self, own_code=False):
        """With ``own_code`` the project gets a copy of the product to edit, and numba compiles anew."""
        draw_dataset(self.folder / "data", 8, 6, 4, 96)
        self.code.mkdir()
        for name in PRODUCT if own_code else ():
            (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy2)(
                REPOSITORY / name, self.code / name
            )
        (self.code / "src").mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / "tests/toy.py", self.code / "src")
        return self

    @property
    def env(self):
        return os.environ | {"PYTHONPATH": str(self.code / "src")}

    def command(self, *options):
        (self.folder / "config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        return [
            self.python,
            "-m",
            "obbstack",
            "run",
            str(self.folder / "config.yaml"),
            "--out",
            str(self.out),
            *options,
        ]

    def run(self, *options, fails=False, **env):
        done = subprocess.run(
            self.command(*options), env=self.env | env, capture_output=True, text=True
        )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done

    def jobs(self):
        """What a dry run would do, as 'rule member split'. The output is kept in ``said``."""
        self.said, jobs = self.run("-n").stdout, set()
        for rule, block in re.findall(r"^(?:local)?rule (\w+):\n((?: .*\n)+)", self.said, re.M):
            wildcards = re.search(r"wildcards: (.*)", block)
            jobs.add(
                " ".join(
                    [
                        rule,
                        *re.findall(r"(?:member|split)=([^,]+)", wildcards[1] if wildcards else ""),
                    ]
                )
            )
        return jobs - {"all"}

    def detections(self):
        files = sorted([*self.out.glob("members/*/*.parquet"), self.out / "ensemble/test.parquet"])
        return {str(file.relative_to(self.out)): rows_of(parquet.load(file)) for file in files}


def append(file, text):
    with file.open("a") as opened:
        opened.write(text)
