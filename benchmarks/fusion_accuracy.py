"""Out-of-fold AP of every method on real detections, averaged over several ways to draw the folds."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from obbstack import jobs
from obbstack.ensemble.folds import assign_folds
from obbstack.ensemble.pool import make_pool
from obbstack.ensemble.selection import (
    CORRECTED,
    METHODS,
    cross_validated,
    fit,
    fit_corrected_member,
    member_scores,
)
from obbstack.evaluation.intervals import area_metrics
from obbstack.evaluation.matching import match
from obbstack.formats.reading import read
from obbstack.formats.sources import read_scene_list


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("members", type=Path, nargs="+")
    parser.add_argument("--scenes", type=Path)
    parser.add_argument("--classes")
    parser.add_argument(
        "--draws", type=int, default=3, help="the first is the one that `compare` uses"
    )
    args = parser.parse_args()
    members = {str(path): read(path, "detections") for path in args.members}
    scenes = args.scenes and list(read_scene_list(args.scenes))
    classes = args.classes and args.classes.split(",")
    labels, members = jobs.narrowed(read(args.labels, "labels"), members, scenes, classes, "auto")
    pool = make_pool(members, labels.scenes, labels.classes)
    print(
        "best member, by each figure",
        (100 * np.max(list(member_scores(pool, labels).values()), axis=0)).round(1),
    )
    for name, learn in (
        {CORRECTED: fit_corrected_member} | {m: partial(fit, m) for m in METHODS}
    ).items():
        fused = (
            cross_validated(pool, labels, assign_folds(labels, seed), learn)
            for seed in range(args.draws)
        )
        scores = 100 * np.array([area_metrics(labels, match(labels, boxes)) for boxes in fused])
        print(
            f"{name:<28}first {scores[0].round(1)}  mean {scores.mean(0).round(1)}"
            f"  spread {np.ptp(scores, axis=0).round(1)}"
        )


if __name__ == "__main__":
    main()
