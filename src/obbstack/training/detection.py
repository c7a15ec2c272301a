"""Running a member over stored tiles."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from obbstack.arrays import Ints
from obbstack.detectors.base import Detector
from obbstack.imagery.radiometry import Pixels
from obbstack.imagery.store import TileStore
from obbstack.progress import Progress
from obbstack.settings import Inference
from obbstack.table import Boxes
from obbstack.training.found import Found
from obbstack.training.inference import Predictor

READ_AHEAD = 32


class Member:
    def __init__(
        self,
        detector: Detector,
        classes: tuple[str, ...],
        inference: Inference,
        device: torch.device,
    ) -> None:
        self.classes, self.predictor = classes, Predictor(detector, inference, device)

    def tiles_per_second(self, store: TileStore, tiles: int = 8) -> float:
        """Time single tiles from memory to boxes, as papers do."""
        pixels = [store.pixels(k) for k in range(min(tiles, len(store)))]
        self.predictor(pixels[:1])
        started = time.perf_counter()
        for tile in pixels:
            self.predictor([tile])
        return len(pixels) / (time.perf_counter() - started)

    def boxes(self, found: Found, scenes: tuple[str, ...], scene: Ints) -> Boxes:
        """Name what was found. ``scenes`` were all looked at, and ``scene`` has each row's."""
        columns = {"score": found.score}
        return Boxes(scenes, self.classes, scene, found.label, found.corners, columns, listed=True)

    def detect_stored(self, store: TileStore, numbers: Ints) -> Boxes:
        """Return boxes in tile pixels, with a ``tile`` column, from some of the store's tiles."""

        def pixels() -> Iterator[Pixels]:
            progress, pending = Progress("tiles", len(numbers)), deque[Future[Pixels]]()
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                for done in range(len(numbers)):
                    pending.extend(
                        pool.submit(store.pixels, k)
                        for k in numbers[done + len(pending) : done + READ_AHEAD]
                    )
                    yield pending.popleft().result()
                    progress.update(done + 1)

        rows, columns = (store.index[side][numbers].tolist() for side in ("rows", "columns"))
        self.predictor.expect(zip(rows, columns, strict=True))
        found = self.predictor(pixels())
        tile = numbers[found.tile]
        return self.boxes(found, store.scenes, store.index["scene"][tile]).with_columns(tile=tile)
