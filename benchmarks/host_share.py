"""What the host must do for each tile to keep a GPU fed, in milliseconds of one core. Needs no GPU.

Each paper-size network looks at one scene, and its answers then stand in for it.
"""

import argparse
import os
from itertools import cycle

os.environ["NUMBA_NUM_THREADS"] = "1"

import numpy as np
import torch
from member_feeding import member_of, stored
from member_work import Case
from timing import best_of

from obbstack.detectors.base import Candidates
from obbstack.imagery.merging import merge_stored
from obbstack.presets import MODELS
from obbstack.settings import Merging
from obbstack.training.devices import keep_freed_memory, mixed_precision
from obbstack.training.inference import GPU_BATCH_PIXELS
from obbstack.training.sampling import Batches

TILES = 250


def stages(case: Case) -> dict[str, float]:
    member, predictor = member_of(case), case.predictor
    with stored(case, TILES) as store:
        numbers = np.arange(TILES)
        scene = [store.pixels(k) for k in np.flatnonzero(store.index["scene"] == 0)]
        with torch.inference_mode(), mixed_precision(case.device):
            answers = cycle([predictor.look(torch.from_numpy(pixels)[None]) for pixels in scene])

        def look(pixels: torch.Tensor, _: int | None = None) -> Candidates:
            found = Candidates(*map(torch.cat, zip(*(next(answers) for _ in pixels), strict=True)))
            return found._replace(crowded=torch.zeros_like(found.crowded))

        torch.set_num_threads(1)
        predictor.look, predictor.pixels_per_batch = look, GPU_BATCH_PIXELS
        found, batches = member.detect_stored(store, numbers), Batches(store, case.batches.recipe)
        steps = max(1, 40 // batches.recipe.batch)
        work = {
            "draw a sample": (
                lambda: [batches[k] for k in range(steps)],
                steps * batches.recipe.batch,
            ),
            "read": (lambda: [store.pixels(k).shape for k in numbers], TILES),
            "batch and NMS": (lambda: predictor(scene[k % len(scene)] for k in numbers), TILES),
            "merge": (lambda: merge_stored(found, store, Merging()), TILES),
        }
        times = {name: 1000 * best_of(call) / count for name, (call, count) in work.items()}
    return times | {"boxes": len(found) / TILES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    keep_freed_memory()
    for model in parser.parse_args().models:
        times = stages(Case(model, "paper", None, False, torch.device("cpu")))
        print(f"{model:<16}", *(f"  {name} {x:.2f}" for name, x in times.items()), flush=True)


if __name__ == "__main__":
    main()
