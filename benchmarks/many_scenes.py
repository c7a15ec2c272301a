"""The workflow's own cost at FAIR1M's size: 33,000 tiny scenes and eight members.

Real members would take days, so these are the tests' toy model, and scenes are 32 pixels.
"""

import argparse
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from timing import OBBSTACK, command, row


def prepare(work: Path, scenes: int) -> None:
    rng = np.random.default_rng(0)
    for split, share in {"train": 0.5, "val": 0.25, "test": 0.25}.items():
        for kind in ("images", "labels"):
            (work / split / kind).mkdir(parents=True)
        for k in range(int(scenes * share)):
            Image.fromarray(rng.integers(1, 256, (32, 32), np.uint8)).save(
                data := io.BytesIO(), "BMP"
            )
            (work / split / "images" / f"{split}{k}.bmp").write_bytes(data.getvalue())
            (work / split / "labels" / f"{split}{k}.txt").write_text("2 2 30 2 30 16 2 16 ship 0\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--scenes", type=int, default=33_000)
    parser.add_argument("--plan-only", action="store_true", help="skip the run itself")
    args = parser.parse_args()
    if not args.work.exists():
        prepare(args.work, args.scenes)
    shutil.copy(Path(__file__).parent.parent / "tests/toy.py", args.work)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [str(args.work.resolve()), os.environ.get("PYTHONPATH", "")]
    )
    toy = {
        "model": "toy:Blobs",
        "size": "small",
        "pretrained": False,
        "epochs": 1,
        "batch": 64,
        "views": 1,
    }
    toy |= {"scales": 1, "tile": 32, "overlap": 0, "max_detections": 1, "align_to_labels": False}
    folders = {
        kind: {split: f"{split}/{kind}" for split in ("train", "val", "test")}
        for kind in ("images", "labels")
    }
    config = {
        "dataset": folders,
        "members": {f"m{k}": toy | {"seed": k} for k in range(8)},
        "ensemble": {"method": "wbf"},
    }
    (args.work / "config.yaml").write_text(json.dumps(config))
    run = [*OBBSTACK, "run", args.work / "config.yaml", "--out", args.work / "run"]
    steps = {"first dry run, which checks all data": ["-n"], "dry run": ["-n"]}
    for name, options in (
        steps | ({} if args.plan_only else {"the run": [], "nothing to do": []})
    ).items():
        seconds, megabytes = command(*run, *options, repeats=1)
        row(name, seconds, None, megabytes)
    print(
        sum(len(files) for _, _, files in os.walk(args.work / "run")), "files in the run directory"
    )


if __name__ == "__main__":
    main()
