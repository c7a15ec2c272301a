"""The library calls that the rules make, from tile files on disk, on eight cores."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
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
ACROSS = 4  # drawn tiles along a scene's side


def tiling_of(case: Case) -> Tiling:
    """Whole strides apart, two tiles get the same boxes from random weights too."""
    return Tiling(case.tiles.tile, round(case.tiles.tile / 5 / 32) * 32)


def _write_scene(case: Case, index: Path) -> None:
    """Cut a mosaic into tiles that overlap by a fifth, so that merging has seams to mend."""
    drawn, side, count = case.tiles, case.tiles.tile, ACROSS**2
    blocks = drawn.images[:count].reshape(ACROSS, ACROSS, side, side, 3)
    scene = Scene(index.with_name("scene.bmp"))
    Image.fromarray(np.hstack(np.hstack(blocks))).save(scene.path)
    objects, block = drawn.all_objects[: count * LABELS].astype(float), np.arange(count)
    objects[:, :2] += side * np.stack([block % ACROSS, block // ACROSS], 1).repeat(LABELS, 0)
    label, corners = objects[:, 5].astype(int), to_corners(objects[:, :5].copy())
    labels = Boxes(("scene",), drawn.classes, 0 * label, label, corners, {})
    write_tiles({"scene": scene}, tiling_of(case), Radiometry(), index, labels, CORES)


def _repeat_scene(index: Path, tiles: int) -> None:
    """List the same pixels under other scenes' names, until there are enough tiles to time."""
    table = pq.read_table(index)
    scenes = tiles // len(table) + 1
    names = json.loads(table.schema.metadata[b"obbstack"])
    names["scenes"] = [f"s{k:05}" for k in range(scenes)]
    scene = np.arange(scenes).repeat(len(table))
    table = pa.concat_tables([table] * scenes).set_column(0, "scene", pa.array(scene))
    pq.write_table(table.replace_schema_metadata({"obbstack": json.dumps(names)}), index)


@contextmanager
def stored(case: Case, tiles: int) -> Iterator[TileStore]:
    allowed = os.sched_getaffinity(0)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, allowed)  # the peers come next, and get every core
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        os.sched_setaffinity(0, sorted(allowed)[:CORES])
        torch.set_num_threads(min(CORES, torch.get_num_threads()))
        index = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tiles.parquet")
        _write_scene(case, index)
        _repeat_scene(index, tiles)
        yield TileStore(index)


def member_of(case: Case) -> Member:
    member = Member(case.detector, case.tiles.classes, case.predictor.settings, case.device)
    member.predictor = case.predictor
    return member


def train(case: Case, images: int) -> float:
    """Images a second over an epoch, but for its first steps, in which the workers start."""
    acceleration.PIXELS_TO_COMPILE["training"] = 0 if case.compile else np.inf
    recipe = replace(case.batches.recipe, epochs=1)
    with stored(case, max(images, 3 * loop.LOOK_EVERY * recipe.batch)) as store:
        checkpoint = store.path.with_name("resume.pt")
        _, history = loop.train(case.detector, store, recipe, checkpoint, case.device)
    steps = np.diff([row["step"] for row in history])
    return recipe.batch / np.average([row["seconds"] for row in history[1:]], weights=steps)


def infer(case: Case, images: int) -> float:
    """Images a second, from the files to boxes merged by scene."""
    member, batch = member_of(case), case.inference_batch
    images = max(images + -images % batch, 2 * batch)
    with stored(case, images) as store:
        for count in (2 * batch, images):  # the first loads numba's code
            started = time.perf_counter()
            merge_stored(member.detect_stored(store, np.arange(count)), store, Merging())
        return count / (time.perf_counter() - started)
