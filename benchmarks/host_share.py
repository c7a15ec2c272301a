"""What the host must do for each tile to keep a GPU fed, in milliseconds of one core. Needs no GPU.

Each paper-size network looks at one scene, and its answers then stand in for it.
"""

import argparse
import os
import time
from itertools import cycle, islice

os.environ["NUMBA_NUM_THREADS"] = "1"

import numpy as np
import torch
from member_feeding import member_of, stored, tiling_of
from member_work import Case
from timing import best_of

from obbstack.detectors.base import Candidates
from obbstack.imagery.merging import merge_stored
from obbstack.imagery.scenes import Scene
from obbstack.imagery.store import TileStore
from obbstack.presets import MODELS
from obbstack.settings import Merging, Radiometry
from obbstack.training import loading
from obbstack.training.detection import Member
from obbstack.training.devices import keep_freed_memory, mixed_precision
from obbstack.training.inference import GPU_BATCH_PIXELS
from obbstack.training.sampling import Batches
from obbstack.training.scene_detection import SceneMember, detect_scenes

TILES, SAMPLES = 250, 100


def training_stages(case: Case, store: TileStore) -> dict[str, float]:
    batches = Batches(store, case.batches.recipe, one_shape=True)
    size = batches.recipe.batch
    steps = range(max(2, SAMPLES // size))
    drawing = best_of(lambda: [batches[k].warp for k in steps])
    loading.worker_count = lambda _: 1  # a CPU would have none
    loader = loading.own_parts(batches, 0, case.device)
    next(loader)
    started = time.process_time()  # of this process alone, and not of the worker
    for _ in steps:
        next(loader)
    times = {"draw": drawing, "receive": time.process_time() - started}
    return {name: 1000 * seconds / (len(steps) * size) for name, seconds in times.items()}


def scene_stages(case: Case, member: Member, store: TileStore) -> dict[str, float]:
    """As in `predict`: the thread that drives the GPU, and those that read for it."""
    scenes = dict.fromkeys(store.scenes, Scene(store.path.with_name("scene.bmp")))
    own, everyone = time.thread_time(), time.process_time()
    list(detect_scenes(scenes, [SceneMember(member, tiling_of(case), Merging())], Radiometry()))
    own, everyone = time.thread_time() - own, time.process_time() - everyone
    times = {"predict, drive": own, "predict, read": everyone - own}
    return {name: 1000 * seconds / len(store) for name, seconds in times.items()}


def inference_stages(case: Case, store: TileStore) -> dict[str, float]:
    member, predictor, numbers = member_of(case), case.predictor, np.arange(len(store))
    scene = [store.pixels(k) for k in np.flatnonzero(store.index["scene"] == 0)]
    with torch.inference_mode(), mixed_precision(case.device):
        answers = [predictor.look(torch.from_numpy(pixels)[None]) for pixels in scene]
    turns = cycle(answers)

    def look(pixels: torch.Tensor) -> Candidates:
        found = Candidates(*map(torch.cat, zip(*islice(turns, len(pixels)), strict=True)))
        return found._replace(crowded=torch.zeros_like(found.crowded))

    torch.set_num_threads(1)
    predictor.look, predictor.pixels_per_batch = look, GPU_BATCH_PIXELS
    found = member.detect_stored(store, numbers)
    work = {
        "read": lambda: [store.pixels(k).shape for k in numbers],
        "batch and NMS": lambda: predictor(scene[k % len(scene)] for k in numbers),
        "merge": lambda: merge_stored(found, store, Merging()),
    }
    times = {name: 1000 * best_of(call) / len(store) for name, call in work.items()}
    times |= scene_stages(case, member, store)
    again = np.mean([answer.crowded.item() for answer in answers])
    return times | {"boxes": len(found) / len(store), "share that would run again": again}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    keep_freed_memory()
    for model in parser.parse_args().models:
        case = Case(model, "paper", None, False, torch.device("cpu"))
        with stored(case, TILES) as store:
            times = inference_stages(case, store) | training_stages(case, store)
        print(f"{model:<16}", *(f"  {name} {x:.2f}" for name, x in times.items()), flush=True)


if __name__ == "__main__":
    main()
