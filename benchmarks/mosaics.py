"""Train on a data set's images as they are, and as 16-bit UTM mosaics; score both on its test split.

DATA has images/, labelTxt/ and splits/. Neither run is given splits, and neither sees a test image.
"""

import argparse
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image
from timing import OBBSTACK

import obbstack
from obbstack.formats.options import Options
from obbstack.formats.reading import read
from obbstack.formats.sources import find_images, read_scene_list
from obbstack.formats.writing import write
from obbstack.table import Boxes, concatenate
from obbstack.workflow.launching import plan_from

PER_MOSAIC, WIDTH, GAP = 40, 4200, 24


def write_mosaic(path: Path, east: float, images: dict[str, Path], labels: Boxes) -> Boxes:
    """Lay images in rows with nodata between them. Return their labels in the mosaic's pixels."""
    canvas, corners, x, y, bottom = np.zeros((4 * WIDTH, WIDTH), np.uint16), [], 0, 0, 0
    labels = labels.recode(images)
    for file in images.values():
        pixels = np.asarray(Image.open(file).convert("L"), np.uint16)
        if x + pixels.shape[1] > WIDTH:
            x, y = 0, bottom + GAP
        canvas[y : y + pixels.shape[0], x : x + pixels.shape[1]] = 300 + 37 * pixels
        corners.append((x, y))
        x, bottom = x + pixels.shape[1] + GAP, max(bottom, y + pixels.shape[0])
    path.parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32651", "transform": rasterio.Affine(2, 0, east, 0, -2, 3_400_000)}
    with rasterio.open(
        path, "w", "GTiff", WIDTH, bottom, 1, dtype="uint16", nodata=0, tiled=True, **place
    ) as out:
        out.write(canvas[None, :bottom])
    return replace(labels, corners=labels.corners + np.array(corners)[labels.scene, None]).rename(
        [path.stem] * len(images)
    )


def prepare(data: Path, work: Path) -> None:
    images, labels = find_images(data / "images"), read(data / "labelTxt")
    test = read_scene_list(data / "splits/test.txt")
    for part, names in {
        "known": [name for name in images if name not in test],
        "new": list(test),
    }.items():
        (folder := work / "plain" / part).mkdir(parents=True)
        for name in names:
            (folder / images[name].name).symlink_to(images[name].resolve())
        write(labels.recode(names), work / f"plain/{part}.parquet")
        east = 300_000 + 250_000 * (part == "new")
        placed = [
            write_mosaic(
                work / f"mosaic/{part}/m{k}.tif",
                east + 250 * k,
                {name: images[name] for name in names[k : k + PER_MOSAIC]},
                labels,
            )
            for k in range(0, len(names), PER_MOSAIC)
        ]
        write(
            concatenate(placed),
            work / f"mosaic/{part}.geojson",
            Options(images=find_images(work / "mosaic" / part)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--samples", type=int, default=16_000, help="crops that each run trains on")
    args = parser.parse_args()
    if not args.work.exists():
        prepare(args.data, args.work)
    kinds, runs = {"plain": ("parquet", "parquet"), "mosaic": ("geojson", "gpkg")}, []
    for kind, (suffix, _) in kinds.items():
        member = {"model": "oriented_rcnn", "size": "small", "views": 1}
        file = args.work / kind / "config.yaml"
        out = args.work / kind / "run"
        config = {
            "dataset": {"images": "known", "labels": f"known.{suffix}"},
            "members": {"rcnn": member},
        }
        file.write_text(json.dumps(config))
        member["epochs"] = round(
            args.samples / plan_from(file, out)[0].trained["rcnn"].tile_counts["train"]
        )
        file.write_text(json.dumps(config))
        runs.append(subprocess.Popen([*OBBSTACK, "run", file, "--out", out, "--cores", "1"]))
    if any([run.wait() for run in runs]):  # noqa: C419 - both must end
        raise SystemExit(1)
    for kind, (suffix, output) in kinds.items():
        folder = args.work / kind
        subprocess.run(
            [
                *OBBSTACK,
                "predict",
                folder / "run",
                folder / "new",
                "-o",
                folder / f"all.{output}",
                "--keep",
                "all",
            ],
            check=True,
        )
        labels, found = (
            obbstack.read(folder / name, images=folder / "new")
            for name in (f"new.{suffix}", f"all.{output}")
        )
        print(
            kind,
            {
                metric: round(100 * ap["area"], 1)
                for metric, ap in obbstack.evaluate(labels, found).mean.items()
            },
        )


if __name__ == "__main__":
    main()
