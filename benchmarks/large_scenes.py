"""Time and memory on very large drawn scenes.

`tile` cuts a 159-megapixel PNG with 65,000 labels, beside Ultralytics' split_dota if it is installed.
`huge` tiles a 40,000 x 40,000 GeoTIFF, and with --run predicts it with that finished run.
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image
from timing import OBBSTACK, command, cores, row

from obbstack.demo import draw_scene
from obbstack.formats.writing import write
from obbstack.table import Boxes

PATCH = 1050
OURS = """
import sys
from pathlib import Path
from obbstack.formats.reading import read
from obbstack.imagery.scenes import Scene
from obbstack.imagery.tiling import write_tiles
from obbstack.settings import Radiometry, Tiling
image, out, threads, *labels = sys.argv[1:]
labels = read(Path(labels[0])) if labels else None
write_tiles({"scene": Scene(Path(image))}, Tiling(), Radiometry(), Path(out), labels, int(threads))
"""
THEIRS = """
import sys
from ultralytics.data.split_dota import split_images_and_labels
split_images_and_labels(sys.argv[1], sys.argv[1] + "/split", "train", (1024,), (200,))
"""


def tile(work: Path) -> None:
    image, side = work / "images/train/scene.png", 12 * PATCH
    if not image.exists():
        patch, objects = draw_scene(np.random.default_rng(0), PATCH)
        image.parent.mkdir(parents=True)
        Image.fromarray(np.tile(np.asarray(patch), (12, 12, 1))).save(image, compress_level=3)
        rng = np.random.default_rng(0)
        shapes = np.array([corners - corners.mean(0) for _, corners in objects])
        corners = (
            shapes[rng.integers(len(shapes), size=65_000)]
            + rng.uniform(40, side - 40, (65_000, 1, 2))
        ).round(1)
        zeros = np.zeros(len(corners), np.int64)
        write(Boxes(("scene",), ("ship",), zeros, zeros, corners, {}), work / "labelTxt")
        (work / "labels/train").mkdir(parents=True)
        np.savetxt(
            work / "labels/train/scene.txt",
            np.column_stack([zeros, corners.reshape(-1, 8) / side]),
            "%.6g",
        )
    peer = None
    if find_spec("ultralytics"):
        os.environ["YOLO_OFFLINE"] = "1"
        peer, megabytes = command(sys.executable, "-c", THEIRS, work, repeats=1)
        row("Ultralytics split_dota", peer, None, megabytes)
    seconds, megabytes = command(
        sys.executable, "-c", OURS, image, work / "tiles.parquet", cores(), work / "labelTxt"
    )
    row("obbstack tiling", seconds, peer, megabytes)


def huge(work: Path, run: Path | None, filled: float) -> None:
    image, side = work / "huge.tif", 40_000
    if not image.exists():
        work.mkdir(parents=True, exist_ok=True)
        patch = np.asarray(draw_scene(np.random.default_rng(0), 1000)[0]).transpose(2, 0, 1)
        place = {
            "crs": "EPSG:32632",
            "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_400_000),
        }
        options = {
            "dtype": "uint8",
            "nodata": 0,
            "tiled": True,
            "sparse_ok": True,
            "bigtiff": "yes",
        }
        with rasterio.open(image, "w", "GTiff", side, side, 3, **place, **options) as out:
            for y in range(0, int(side * filled), 1000):
                out.write(np.tile(patch, (1, 1, side // 1000)), window=((y, y + 1000), (0, side)))
    seconds, megabytes = command(
        sys.executable, "-c", OURS, image, work / "huge.parquet", cores(), repeats=1
    )
    row("tiling 40,000 x 40,000", seconds, None, megabytes)
    (work / "huge.pixels").unlink()
    if run:
        seconds, megabytes = command(
            *OBBSTACK, "predict", run, image, "-o", work / "huge.gpkg", repeats=1
        )
        row("predicting it, torch and the models included", seconds, None, megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tile", "huge"])
    parser.add_argument("work", type=Path, help="a scratch folder")
    parser.add_argument("--run", type=Path)
    parser.add_argument(
        "--filled", type=float, default=1.0, help="the share of the huge scene that is not nodata"
    )
    args = parser.parse_args()
    tile(args.work) if args.what == "tile" else huge(args.work, args.run, args.filled)


if __name__ == "__main__":
    main()
