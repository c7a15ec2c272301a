"""The library calls that the rules make, from tile files on disk, on eight cores."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from member_work import LABELS, Case
from PIL import Image

from obbstack.geometry.rectangles import to_corners
from obbstack.imagery.merging import merge_stored
from obbstack.imagery.scenes import Scene
from obbstack.imagery.store import TileStore
from obbstack.imagery.tiling import write_tiles
from obbstack.settings import Merging, Radiometry, Tiling
from obbstack.table import Boxes
from obbstack.training import acceleration, loop
from obbstack.training.detection import Member

CORES = 8


@contextmanager
def _stored(case: Case) -> Iterator[TileStore]:
    drawn, allowed = case.tiles, os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:CORES])
    torch.set_num_threads(min(CORES, len(allowed)))
    with tempfile.TemporaryDirectory() as scratch:
        scenes = {f"s{k:02}": Scene(Path(scratch, f"{k}.bmp")) for k in range(len(drawn.images))}
        for scene, pixels in zip(scenes.values(), drawn.images, strict=True):
            Image.fromarray(pixels).save(scene.path)
        objects = drawn.all_objects.astype(float)
        scene, label = np.arange(len(objects)) // LABELS, objects[:, 5].astype(int)
        corners = to_corners(objects[:, :5].copy())
        labels = Boxes(tuple(scenes), drawn.classes, scene, label, corners, {})
        index = Path(scratch, "tiles.parquet")
        write_tiles(scenes, Tiling(drawn.tile, 0), Radiometry(), index, labels, CORES)
        yield TileStore(index)


class _Repeated:
    """A store's tiles many times over, so that one epoch is long enough to time."""

    def __init__(self, store: TileStore, times: int) -> None:
        self.tile, self.classes = store.tile, store.classes
        self.all_objects = np.tile(store.all_objects, (times, 1))
        self.first_object = np.r_[0, np.tile(np.diff(store.first_object), times).cumsum()]
        self.store = store

    def objects(self, tile: int) -> np.ndarray:
        return self.store.objects(tile % len(self.store))

    def pixels(self, tile: int) -> np.ndarray:
        return self.store.pixels(tile % len(self.store))


def train(case: Case, images: int) -> float:
    """Images a second over an epoch, but for its first steps, in which the workers start."""
    acceleration.PIXELS_TO_COMPILE["training"] = 0 if case.compile else np.inf
    recipe = replace(case.batches.recipe, epochs=1)
    with _stored(case) as store:
        tiles = _Repeated(store, max(images, 3 * loop.LOOK_EVERY * recipe.batch) // len(store) + 1)
        checkpoint = store.path.with_name("resume.pt")
        _, history = loop.train(case.detector, tiles, recipe, checkpoint, case.device)
    steps = np.diff([row["step"] for row in history])
    return recipe.batch / np.average([row["seconds"] for row in history[1:]], weights=steps)


def infer(case: Case, images: int) -> float:
    """Images a second, from the files to boxes merged by scene."""
    with _stored(case) as store:
        member = Member(case.detector, store.classes, case.predictor.settings, case.device)
        member.predictor, batch = case.predictor, case.inference_batch
        for count in (batch, images // batch * batch + batch):  # the first loads numba's code
            started = time.perf_counter()
            found = member.detect_stored(store, np.arange(count) % len(store))
            # Each pass over the tiles stands for other scenes, so merge as many boxes apart.
            for part in np.array_split(np.arange(len(found)), count // len(store) + 1):
                merge_stored(found.take(part), store, Merging())
        return count / (time.perf_counter() - started)
