"""Cutting a scene's pixels and labels into tiles."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from rasterio.windows import Window

from obbstack.arrays import Floats, Ints
from obbstack.geometry.neighbours import overlapping_pairs
from obbstack.geometry.overlap import paired_intersections
from obbstack.geometry.rectangles import outlines, to_corners, to_rectangles
from obbstack.imagery.grid import Tile
from obbstack.imagery.radiometry import Pixels, read_rgb
from obbstack.imagery.scenes import open_scene
from obbstack.settings import Radiometry

MIN_VISIBLE = 0.7  # a tile keeps, whole, each object of which it shows this share
MOST_STRIP_PIXELS = 1 << 26  # beyond this, formats that can seek are read tile by tile
_READ_PIXELS = 1 << 22  # at a time, so that deep pixels are never held for a whole strip


def _fill(pixels: Pixels, dataset: Any, radiometry: Radiometry, x: int, y: int) -> Pixels:
    height, width, _ = pixels.shape
    step = max(1, _READ_PIXELS // width)
    for start in range(0, height, step):
        window = Window(x, y + start, width, min(step, height - start))
        pixels[start : start + step] = read_rgb(dataset, radiometry, window)
    return pixels


def _windows(dataset: Any, radiometry: Radiometry, tiles: Sequence[Tile]) -> Iterator[Pixels]:
    """Yield each tile's window, reading every row once: PNG and JPEG cannot seek backwards."""
    # The tiles of an area may span only a small part of the scene's width.
    left = min((tile.x for tile in tiles), default=0)
    width = max((tile.x + tile.width for tile in tiles), default=0) - left
    strip, top = np.empty((0, width, 3), np.uint8), 0
    for (y, height), row in groupby(tiles, lambda tile: (tile.y, tile.height)):
        if height * width > MOST_STRIP_PIXELS and dataset.driver not in ("PNG", "JPEG"):
            for tile in row:
                yield _fill(
                    np.empty((height, tile.width, 3), np.uint8), dataset, radiometry, tile.x, y
                )
            continue
        kept = strip[y - top :][:height] if y >= top else strip[:0]
        strip, top = np.empty((height, width, 3), np.uint8), y
        strip[: len(kept)] = kept
        _fill(strip[len(kept) :], dataset, radiometry, left, y + len(kept))
        yield from (strip[:, tile.x - left :][:, : tile.width] for tile in row)


def read_tiles(path: Path, tiles: Sequence[Tile], radiometry: Radiometry) -> Iterator[Pixels]:
    """Yield each tile's ``(H, W, 3)`` pixels, holding one row of tiles in memory."""
    with open_scene(path) as dataset:
        for tile, pixels in zip(tiles, _windows(dataset, radiometry, tiles), strict=True):
            if tile.scale == 1:
                yield pixels
                continue
            rows, columns = tile.shape
            # The box makes the scale exact even where the window's size does not divide.
            box = (0, 0, min(columns / tile.scale, tile.width), min(rows / tile.scale, tile.height))
            image = Image.fromarray(pixels).resize((columns, rows), Image.Resampling.BILINEAR, box)
            yield np.asarray(image)


def assign_labels(corners: Floats, tiles: Sequence[Tile]) -> tuple[Ints, Ints, Floats]:
    """Return, in order of tile: the tile, the label's row, and its rectangle in tile pixels."""
    x, y, width, height, scale = np.array(tiles, np.float64).T
    windows, rectangles = outlines(x, y, width, height), to_rectangles(corners)
    boxes = to_corners(rectangles)
    row, tile, _ = overlapping_pairs(
        boxes, np.zeros(len(boxes), np.int64), windows, np.zeros(len(tiles), np.int64)
    )
    # An object that leaves the scene is judged by the part that any tile could show.
    scene = outlines(
        x[:1] * 0, y[:1] * 0, (x + width).max(keepdims=True), (y + height).max(keepdims=True)
    )
    in_scene = paired_intersections(boxes, scene.repeat(len(boxes), 0))
    seen = paired_intersections(boxes[row], windows[tile]) >= MIN_VISIBLE * in_scene[row]
    order = np.flatnonzero(seen)[np.lexsort((row[seen], tile[seen]))]
    row, tile = row[order], tile[order]
    local = rectangles[row]
    local[:, :2] -= np.stack([x[tile], y[tile]], axis=1)
    local[:, :4] *= scale[tile, None]
    return tile, row, local
