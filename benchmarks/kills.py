"""Kill a run at seeded moments in all its stages; it must end with an unbroken run's detections."""

import argparse
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import yaml
from timing import OBBSTACK

from obbstack.demo import draw_dataset
from obbstack.formats import parquet
from obbstack.workflow import ROOT

# How many kills fall within a random delay after a job of each rule has begun.
STAGES = {"index": 1, "tile": 2, "train": 6, "detect": 3, "align": 1, "merge": 2}
STAGES |= {"fit": 1, "fuse": 1, "bundle": 1, "evaluate": 1, "write": 1}
DELAYS = {"train": 9.0, "detect": 1.0, "align": 1.0}


def kill_in(stage: str, run: list, out: Path, delay: float) -> bool:
    """Return whether the run was still going when it was killed."""
    started, quiet = time.time(), subprocess.DEVNULL
    process = subprocess.Popen(run, stdout=quiet, stderr=quiet, start_new_session=True)
    # A job of this stage or, if those are all done, of a later one.
    rules = tuple(STAGES)[list(STAGES).index(stage) :]

    def begun() -> bool:
        try:
            return any(
                log.stat().st_mtime > started
                for log in out.glob("logs/**/*.log")
                if log.relative_to(out).parts[1].startswith(rules)
            )
        except FileNotFoundError:  # Snakemake removed a log meanwhile
            return False

    while process.poll() is None and not begun():
        time.sleep(0.02)
    time.sleep(delay)
    if going := process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    time.sleep(0.3)
    return going


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new scratch folder")
    work, rng = parser.parse_args().work, random.Random(0)
    draw_dataset(work / "scenes", 48, 16, 16, 128)
    config = yaml.safe_load((ROOT / "config/demo.yaml").read_text())
    config["members"] = {
        name: own | {"epochs": 40, "resources": {"threads": 1}}
        for name, own in config["members"].items()
    }
    (work / "config.yaml").write_text(json.dumps(config))
    run = [*OBBSTACK, "run", work / "config.yaml", "--out"]
    subprocess.run([*run, work / "unbroken"], check=True, capture_output=True)
    kills = 0
    for stage in (stage for stage, count in STAGES.items() for _ in range(count)):
        killed = kill_in(
            stage, [*run, work / "broken"], work / "broken", rng.uniform(0, DELAYS.get(stage, 0.05))
        )
        kills += killed
        print(stage, "killed" if killed else "had finished", flush=True)
    subprocess.run([*run, work / "broken"], check=True, capture_output=True)
    for file in [
        *work.glob("unbroken/members/*/*.parquet"),
        work / "unbroken/ensemble/test.parquet",
    ]:
        first, second = (
            parquet.load(work / name / file.relative_to(work / "unbroken"))
            for name in ("unbroken", "broken")
        )
        for a, b in (
            (first.corners, second.corners),
            (first.score, second.score),
            (first.group, second.group),
        ):
            np.testing.assert_array_equal(a, b)
    print(f"{kills} kills, and identical detections")


if __name__ == "__main__":
    main()
