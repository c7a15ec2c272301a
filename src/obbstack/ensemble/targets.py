"""What the learned methods are taught: the evaluator's own verdicts."""

from dataclasses import replace

import numpy as np

from obbstack.arrays import Floats, Ints
from obbstack.ensemble.linear import fit_curve, logit
from obbstack.errors import InputError
from obbstack.evaluation.matching import HIT, IGNORED, match
from obbstack.table import Boxes

FEWEST_HITS = 10


class TooFewHits(InputError):
    """The labelled scenes hold too little to learn from."""


def require_hits(count: int) -> None:
    if count < FEWEST_HITS:
        raise TooFewHits(f"only {count} detections hit a label, and fitting needs {FEWEST_HITS}")


def verdicts(
    labels: Boxes, boxes: Boxes, score: Floats | None = None
) -> tuple[Ints, Floats, Floats]:
    """Return the rows that the evaluator judges, which are hits, and at what share of the IoUs."""
    matches = match(labels, boxes if score is None else replace(boxes, columns={"score": score}))
    judged = matches.outcome[:, 0] != IGNORED
    hits = matches.outcome[judged] == HIT
    return matches.row[judged], hits[:, 0].astype(np.float64), hits.mean(1)


def fit_calibration(labels: Boxes, boxes: Boxes) -> dict[str, float]:
    """Fit the curve that turns these boxes' scores into probabilities of a hit."""
    rows, hit, _ = verdicts(labels, boxes)
    return fit_curve(logit(boxes.score[rows], 1e-12, 1 - 1e-12), hit)
