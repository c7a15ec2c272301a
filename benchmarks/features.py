"""Time every feature on a small and a large input: in the library, as a command, and as a rule.

Members are the tests' toy model, so that no network hides the rest. `members.py` times the real ones.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
from timing import OBBSTACK, best_of, command

import obbstack
from obbstack.demo import draw_dataset
from obbstack.formats.sources import find_images

HERE = Path(__file__).parent
MEMBERS = ("model_0", "model_1", "model_2")
# The share of DOTA val's boxes, then the number and side of the drawn scenes.
SIZES = {"small": (0.02, 20, 256), "large": (1.0, 60, 1024)}
OUTPUTS = {"parquet": "out.parquet", "csv": "out.csv", "coco": "out.json"}
OUTPUTS |= {"gpkg": "out.gpkg", "geojson": "out.geojson"}
OUTPUTS |= {name: name for name in ("dota", "fair1m", "dior", "yolo", "labelme")}


def show(feature: str, size: str, way: str, seconds: float, count: int, unit: str) -> None:
    each = f"{1e6 * seconds / count:10.1f} µs a {unit}"
    print(f"{feature:<20}{size:<7}{way:<9}{seconds:8.2f} s{each}", flush=True)


def as_command(*arguments: object) -> float:
    return command(*OBBSTACK, *arguments, repeats=1)[0]


def blank_rasters(folder: Path, scenes: list[str]) -> None:
    """Headers alone, side by side on a map, which is all that map layers and YOLO text read."""
    folder.mkdir()
    options = {"dtype": "uint8", "crs": "EPSG:32632", "tiled": True, "sparse_ok": True}
    for k, scene in enumerate(scenes):
        east, north = 300_000 + 6000 * (k % 30), 5_400_000 + 6000 * (k // 30)
        place = rasterio.Affine(0.25, 0, east, 0, -0.25, north)
        rasterio.open(
            folder / f"{scene}.tif", "w", "GTiff", 16384, 16384, 1, transform=place, **options
        ).close()


def time_formats(folder: Path, size: str) -> None:
    labels, images = obbstack.read(folder / "labelTxt"), folder / "images"
    blank_rasters(images, list(labels.scene.cat.categories))
    for name, file in OUTPUTS.items():
        out = folder / file
        write = partial(obbstack.write, labels, out, format=name, images=images)
        show(f"write {name}", size, "library", best_of(write, 2, 1), len(labels), "box")
        read = partial(obbstack.read, out, images=images)
        show(f"read {name}", size, "library", best_of(read, 2, 1), len(labels), "box")
    seconds = as_command("convert", folder / "labelTxt", "-o", folder / "out.parquet")
    show("convert", size, "command", seconds, len(labels), "box")


def time_fusion(folder: Path, size: str) -> None:
    labels = obbstack.read(folder / "labelTxt")
    members = {name: obbstack.read(folder / name) for name in MEMBERS}
    boxes, models = sum(map(len, members.values())), []
    calls = {
        "evaluate": lambda: obbstack.evaluate(labels, members[MEMBERS[0]]),
        "fit": lambda: models.append(obbstack.fit(labels, members)),
        "fuse": lambda: obbstack.fuse(members, models[0]),
        "compare": lambda: obbstack.compare(labels, members),
    }
    for feature, call in calls.items():
        show(feature, size, "library", best_of(call, 2, 1), boxes, "box")
    known, model = ("--labels", folder / "labelTxt"), folder / "model.json"
    named = [word for name in MEMBERS for word in ("--member", f"{name}={folder / name}")]
    for arguments in (
        ("evaluate", *known, "--detections", folder / MEMBERS[0]),
        ("fit", *known, *named, "-o", model),
        ("fuse", "--model", model, *named, "-o", folder / "fused.parquet"),
        ("compare", *known, *named, "--report", folder / "report.html"),
    ):
        show(arguments[0], size, "command", as_command(*arguments), boxes, "box")
    print(f"the report has {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")


def time_workflow(folder: Path, size: str) -> None:
    _, scenes, side = SIZES[size]
    draw_dataset(folder / "data", scenes // 2, scenes // 4, scenes // 4, side)
    toy = {"model": "toy:Blobs", "size": "small", "pretrained": False, "epochs": 1, "views": 1}
    splits = {split: f"data/splits/{split}.txt" for split in ("train", "val", "test")}
    dataset = {"images": "data/images", "labels": "data/labelTxt", "splits": splits}
    config, out, pixels = folder / "config.yaml", folder / "run", scenes * side**2 // 1000
    config.write_text(json.dumps({"dataset": dataset, "members": {"toy": toy | {"scales": 1}}}))
    for name, arguments in {
        "check": ("check", config, "--sheet", folder / "x.tiles.png"),
        "run": ("run", config, "--out", out, "--cores", 1),
        "run, nothing to do": ("run", config, "--out", out),
        "predict": (
            "predict",
            out,
            *find_images(folder / "data/images").values(),
            "-o",
            folder / "p.parquet",
        ),
    }.items():
        show(name, size, "command", as_command(*arguments), pixels, "kilopixel")
    times = Counter()
    for file in out.glob(".snakemake/metadata/**/*"):
        if file.is_file():
            job = json.loads(file.read_text())
            times[job["rule"], job["job_hash"]] = job["endtime"] - job["starttime"]
    for rule in sorted({rule for rule, _ in times}):
        longest = np.max([seconds for (name, _), seconds in times.items() if name == rule])
        show(rule, size, "rule", longest, pixels, "kilopixel")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new scratch folder")
    parser.add_argument("--parts", nargs="+", default=["formats", "fusion", "workflow"])
    args = parser.parse_args()
    args.work.mkdir(parents=True)
    shutil.copy(HERE.parent / "tests/toy.py", args.work)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(args.work), os.environ.get("PYTHONPATH", "")])
    parts = {"formats": time_formats, "fusion": time_fusion, "workflow": time_workflow}
    for size, (scale, *_) in SIZES.items():
        folder = args.work / size
        making = [sys.executable, HERE / "workload.py", folder, f"--scale={scale}", "--seed=7"]
        subprocess.run(making, check=True, stdout=subprocess.DEVNULL)
        for part in args.parts:
            parts[part](folder, size)


if __name__ == "__main__":
    main()
