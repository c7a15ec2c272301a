"""What each part of `context` adds: out-of-fold AP50:95 on a run's members, with one part left out."""

import argparse
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from obbstack import jobs
from obbstack.ensemble import blending, context, corrections, surroundings
from obbstack.ensemble.folds import assign_folds
from obbstack.ensemble.pool import make_pool
from obbstack.ensemble.selection import cross_validated, fit, member_scores
from obbstack.evaluation.intervals import area_metrics
from obbstack.evaluation.matching import match
from obbstack.formats.reading import read
from obbstack.table import concatenate


def fused_corrected(model, boxes, rectangles, pulls=None):
    """Only the fused boxes come with their neighbours' pulls."""
    return rectangles if pulls is None else corrections.corrected(model, boxes, rectangles, pulls)


WITHOUT = {
    "each member's correction": (context, "corrected", fused_corrected),
    "learned averaging weights": (blending, "STEPS", 0),
    "the pull of neighbours": (context, "likeness", lambda *a: ({}, surroundings.likeness(*a)[1])),
    "their support": (context, "likeness", lambda *a: (surroundings.likeness(*a)[0], {})),
    "rival boxes": (context, "rivalry", lambda *_: {}),
    "scene statistics": (context, "scene_statistics", lambda *_: {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="of both val and test")
    parser.add_argument("run", type=Path)
    parser.add_argument("--draws", type=int, default=3, help="ways to draw the folds")
    args = parser.parse_args()
    threadpool_limits(1, "blas")  # as the product's own jobs do
    members = {
        folder.name: concatenate([read(folder / f"{split}.parquet") for split in ("val", "test")])
        for folder in sorted(args.run.glob("members/*"))
    }
    scenes = next(iter(members.values())).scenes
    labels, members = jobs.narrowed(read(args.labels, "labels"), members, scenes, None, "auto")
    pool = make_pool(members, labels.scenes, labels.classes)

    def show(name: str, method: str) -> None:
        folds = (assign_folds(labels, seed) for seed in range(args.draws))
        fused = (cross_validated(pool, labels, fold, partial(fit, method)) for fold in folds)
        scores = [100 * area_metrics(labels, match(labels, boxes))[-1] for boxes in fused]
        print(f"{name:<36}{np.mean(scores):5.1f}  spread {np.ptp(scores):.1f}", flush=True)

    for name, scores in member_scores(pool, labels).items():
        print(f"{name:<36}{100 * scores[-1]:5.1f}")
    for method in ("obbstacking", "wbf", "context"):
        show(method, method)
    for part, change in WITHOUT.items():
        with patch.object(*change):
            show(f"without {part}", "context")


if __name__ == "__main__":
    main()
