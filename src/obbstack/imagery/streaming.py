"""Tiles straight from scenes, in portions that are read while the one before is in use."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import rasterio

from obbstack.imagery.radiometry import Pixels
from obbstack.imagery.scenes import Scene, open_scene
from obbstack.imagery.tiling import scene_tiles, tiles_of
from obbstack.settings import Radiometry, Tiling

Item = TypeVar("Item")
Cut = tuple[dict[str, Any], Pixels]  # a tile's index entry and its pixels


class Portion(NamedTuple):
    tiling: Tiling
    tiles: list[Cut]  # an entry's ``scene`` counts from the start of its group


def bunched(sized: Iterable[tuple[Item, int]], most: int) -> Iterator[list[Item]]:
    """Bunch consecutive items up to a total size. A larger item stays alone."""
    bunch: list[Item] = []
    total = 0
    for item, size in sized:
        if bunch and total + size > most:
            yield bunch
            bunch, total = [], 0
        bunch.append(item)
        total += size
    if bunch:
        yield bunch


def one_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Make each item while the last is in use. One thread does it all, as GDAL's state is its own."""
    with ThreadPoolExecutor(1) as thread:

        def following() -> list[Item]:
            return next(([item] for item in items), [])

        try:
            coming = thread.submit(following)
            while ready := coming.result():
                coming = thread.submit(following)
                yield ready.pop()
        finally:
            thread.submit(items.close)


class TileStream:
    """Scenes in groups: small ones side by side, and a large one alone, in several portions."""

    def __init__(
        self,
        scenes: Mapping[str, Scene],
        tilings: Iterable[Tiling],
        radiometry: Radiometry,
        portion_pixels: int,
        threads: int,
    ) -> None:
        self.scenes, self.radiometry = scenes, radiometry
        self.portion_pixels, self.threads = portion_pixels, threads
        self.shapes = {tiling: Counter[tuple[int, int]]() for tiling in tilings}
        self.groups = list(bunched(map(self._plan, scenes), portion_pixels))

    def _plan(self, name: str) -> tuple[str, int]:
        """Count a scene's tiles by shape, and return the pixels of its largest tiling."""
        with open_scene(self.scenes[name].path) as dataset:
            size, pixels = (dataset.width, dataset.height), 0
        for tiling, counts in self.shapes.items():
            shapes = [tile.shape for tile in tiles_of(self.scenes[name], *size, tiling)]
            counts.update(shapes)
            pixels = max(pixels, sum(rows * columns for rows, columns in shapes))
        return name, pixels

    def _portions(self, group: list[str], tiling: Tiling, pool: Executor) -> Iterator[Portion]:
        def cut(number: int, name: str) -> Iterator[Cut]:
            for entry, pixels in scene_tiles(self.scenes[name], tiling, self.radiometry):
                # A copy of a view, which would keep its whole strip of the scene in memory.
                yield entry | {"scene": number}, np.ascontiguousarray(pixels)

        scenes: Iterator[Iterable[Cut]] = map(cut, range(len(group)), group)
        if len(group) > 1:
            scenes = pool.map(list, scenes)
        sized = ((tile, tile[1].size // 3) for tile in chain.from_iterable(scenes))
        for tiles in bunched(sized, self.portion_pixels):
            yield Portion(tiling, tiles)

    def _read(self) -> Generator[Portion | None, None, None]:
        # The setting holds in this thread only, which reads the scenes that are alone in a group.
        with rasterio.Env(GDAL_NUM_THREADS=self.threads), ThreadPoolExecutor(self.threads) as pool:
            for group in self.groups:
                for tiling in self.shapes:
                    yield from self._portions(group, tiling, pool)
                yield None  # so that a group ends before the next one's faults can surface

    def __iter__(self) -> Iterator[tuple[list[str], Iterator[Portion]]]:
        """Yield each group's names and its portions, which must all be taken before the next."""
        with closing(one_ahead(self._read())) as portions:
            for group in self.groups:
                yield group, iter(portions.__next__, None)
