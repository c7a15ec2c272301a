"""Where a scene's tiles lie."""

import math
from typing import NamedTuple

from obbstack.settings import Tiling


class Tile(NamedTuple):
    """A window in scene pixels, and the tile pixels per scene pixel."""

    x: int
    y: int
    width: int
    height: int
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns of the tile's pixels. Tiles of small scenes are not padded."""
        rows, columns = (int(side * self.scale + 1e-6) for side in (self.height, self.width))
        return max(1, rows), max(1, columns)


def starts(length: int, window: int, overlap: int) -> list[int]:
    """Evenly stepped starts, the last pulled back so that its window ends with the scene."""
    if length <= window:
        return [0]
    step = max(1, window - overlap)
    return [min(k * step, length - window) for k in range(math.ceil((length - window) / step) + 1)]


def tile_grid(width: int, height: int, tiling: Tiling, zoom: float = 1.0) -> list[Tile]:
    """Return a scene's tiles, scale by scale and row by row."""
    if tiling.whole_scenes:
        return [Tile(0, 0, width, height, tiling.tile / max(width, height))]
    tiles = []
    for scale in (scale * zoom for scale in tiling.scales):
        window, overlap = int(tiling.tile / scale), int(tiling.overlap / scale)
        tiles += [
            Tile(x, y, min(window, width), min(window, height), scale)
            for y in starts(height, window, overlap)
            for x in starts(width, window, overlap)
        ]
    return tiles
