"""Tiles on disk: one file of losslessly packed pixels, and a Parquet index beside it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from obbstack.arrays import compiled

PLACE = ("x", "y", "width", "height", "scale", "scene_width", "scene_height")
SCHEMA = pa.schema(
    [
        *[(name, pa.int64()) for name in ("scene", "rows", "columns", "offset", "length")],
        *[(name, pa.float64() if name == "scale" else pa.int64()) for name in PLACE],
        ("objects", pa.list_(pa.float32())),  # cx, cy, w, h, angle, class, cx, ...
    ]
)


def pixels_beside(index: Path) -> Path:
    return index.with_suffix(".pixels")


def pack(pixels: NDArray[np.uint8]) -> bytes:
    """Compress the differences between rows: nearly PNG's size, at many times its speed."""
    steps = np.empty(pixels.shape, np.uint8)
    steps[0] = pixels[0]
    np.subtract(pixels[1:], pixels[:-1], out=steps[1:])
    return bytes(pa.Codec("zstd", 1).compress(steps.data, asbytes=True))


@compiled
def _running_sum(steps: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """`np.cumsum` down the rows, but vectorised, and leaving other threads free to run."""
    pixels = np.empty(steps.shape, np.uint8)
    pixels[0] = steps[0]
    for row in range(1, len(steps)):
        above, step, here = pixels[row - 1], steps[row], pixels[row]
        for k in range(len(here)):
            here[k] = above[k] + step[k]
    return pixels


class TileStore:
    """Random access to one split's tiles."""

    def __init__(self, index: Path) -> None:
        table = pq.read_table(index)
        names = json.loads(table.schema.metadata[b"obbstack"])
        self.scenes: tuple[str, ...] = tuple(names["scenes"])
        self.classes: tuple[str, ...] = tuple(names["classes"])
        self.tile: int = names["tile"]
        self.path = pixels_beside(index)
        objects = table["objects"].combine_chunks()
        self.all_objects: NDArray[np.float32] = objects.values.to_numpy().reshape(-1, 6)
        self.first_object: NDArray[np.int32] = objects.offsets.to_numpy() // 6
        self.index: dict[str, NDArray[Any]] = {
            name: table[name].to_numpy() for name in table.column_names if name != "objects"
        }

    def __len__(self) -> int:
        return len(self.index["scene"])

    def objects(self, tile: int) -> NDArray[np.float32]:
        """Return rows of a rectangle in tile pixels and its class."""
        return self.all_objects[self.first_object[tile] : self.first_object[tile + 1]]

    def pixels(self, tile: int) -> NDArray[np.uint8]:
        rows, columns = self.index["rows"][tile], self.index["columns"][tile]
        with self.path.open("rb") as file:
            file.seek(self.index["offset"][tile])
            packed = file.read(self.index["length"][tile])
        steps = np.frombuffer(pa.Codec("zstd").decompress(packed, rows * columns * 3), np.uint8)
        return _running_sum(steps.reshape(rows, -1)).reshape(rows, columns, 3)
