"""What the learned methods are taught: the evaluator's own verdicts."""

from collections.abc import Mapping

import numpy as np

from obbstack.arrays import Floats, Ints, Mask
from obbstack.ensemble.linear import apply_curve, fit_curve, sigmoid
from obbstack.errors import InputError
from obbstack.evaluation.matching import HIT, IGNORED, best_labels, match
from obbstack.table import Boxes

FEWEST_HITS = 10


class TooFewHits(InputError):
    """The labelled scenes hold too little to learn from."""


def require_hits(count: int) -> None:
    if count < FEWEST_HITS:
        raise TooFewHits(f"only {count} detections hit a label, and fitting needs {FEWEST_HITS}")


def verdicts(labels: Boxes, boxes: Boxes) -> tuple[Ints, Floats, Floats]:
    """Return the rows that the evaluator judges, which are hits, and at what share of the IoUs."""
    matches = match(labels, boxes)
    judged = matches.outcome[:, 0] != IGNORED
    hits = matches.outcome[judged] == HIT
    return matches.row[judged], hits[:, 0].astype(np.float64), hits.mean(1)


def on_labels(labels: Boxes, corners: Floats, group: Ints) -> tuple[Mask, Floats]:
    """The paper's looser verdicts, in which every box on an object is a hit, however many there are.

    Returns which boxes are judged, and which of those hit. Those on difficult objects are not.
    """
    best, _ = best_labels(corners, group, labels)
    judged = ~np.append(labels.difficult, False)[best]
    return judged, (best[judged] >= 0).astype(np.float64)


def fit_calibration(labels: Boxes, boxes: Boxes) -> dict[str, float]:
    """Fit the curve that turns these boxes' scores into probabilities of a hit."""
    rows, hit, _ = verdicts(labels, boxes)
    return fit_curve(boxes.score[rows], hit)


def calibrated(boxes: Boxes, curve: Mapping[str, float]) -> Boxes:
    return boxes.with_columns(score=sigmoid(apply_curve(curve, boxes.score)))
