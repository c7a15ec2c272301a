"""Learned corrections of systematic box errors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obbstack.arrays import Floats, Ints, compiled
from obbstack.ensemble.linear import Features, fit_by_class, predict_by_class, robust
from obbstack.evaluation.matching import best_labels
from obbstack.geometry.moments import equivalent_rectangles
from obbstack.geometry.rectangles import align, to_corners
from obbstack.table import Boxes

PARTS = ("x", "y", "length", "width", "angle")
MATCH_IOU = 0.35  # under the evaluator's 0.5, or the worst errors would never be seen
MOST = 0.5  # no correction is larger, however far a box lies from what was fitted
PENALTY, CLASS_PENALTY = 40.0, 60.0
PATCH = 1024  # the side of the ground on which objects of a class are taken to err alike
ALIKE = 0.4  # the share of their errors that they have in common


@compiled
def residuals(found: Floats, wanted: Floats) -> Floats:
    """Return ``(5, N)``: shifts as a share of the box's size, log size ratios, and the turn."""
    result = np.empty((5, len(found)))
    for i in range(len(found)):
        w, h, turn = align(wanted[i, 2], wanted[i, 3], wanted[i, 4], found[i, 4])
        size = np.sqrt(found[i, 2] * found[i, 3])
        result[0, i] = (wanted[i, 0] - found[i, 0]) / size
        result[1, i] = (wanted[i, 1] - found[i, 1]) / size
        result[2, i] = np.log(w / found[i, 2])
        result[3, i] = np.log(h / found[i, 3])
        result[4, i] = turn
    return result


def moved(rectangles: Floats, by: Floats) -> Floats:
    """The inverse of `residuals`."""
    result = rectangles.copy()
    result[:, :2] += (by[:2] * np.sqrt(rectangles[:, 2] * rectangles[:, 3])).T
    result[:, 2:4] *= np.exp(by[2:4]).T
    result[:, 4] += by[4]
    return result


def rectangles_of(corners: Floats) -> Floats:
    """Equivalent rectangles, with sides above zero so that their logarithms exist."""
    rectangles = equivalent_rectangles(corners)
    rectangles[:, 2:4] = np.maximum(rectangles[:, 2:4], 1e-4 * rectangles[:, 2:3] + 1e-12)
    return rectangles


def examples(
    rectangles: Floats, group: Ints, confidence: Floats, labels: Boxes
) -> tuple[Ints, Floats]:
    """Return the most confident box on each label, and that label's rectangle."""
    best, _ = best_labels(to_corners(rectangles), group, labels, MATCH_IOU)
    rows = np.flatnonzero(~np.append(labels.difficult, True)[best])
    rows = rows[np.argsort(-confidence[rows], kind="stable")]
    rows = rows[np.unique(best[rows], return_index=True)[1]]
    return rows, rectangles_of(labels.corners[best[rows]])


def _say(rectangles: Floats, group: Ints) -> Floats:
    """Weigh examples, so that one crowded patch with loose labels cannot outvote many scenes."""
    patch = np.column_stack([group, rectangles[:, :2] // PATCH])
    _, own, count = np.unique(patch, axis=0, return_inverse=True, return_counts=True)
    return 1 / (1 + ALIKE * (count[own] - 1))


def _features(
    rectangles: Floats, confidence: Floats, extra: Mapping[str, Features]
) -> dict[str, Features]:
    """What each part's error may depend on. The inverse sides carry errors of whole pixels."""
    w, h, angle = rectangles[:, 2], rectangles[:, 3], rectangles[:, 4]
    slim, sin, cos = 1 - np.minimum(w, h) / np.maximum(w, h), np.sin(2 * angle), np.cos(2 * angle)
    shift = {"inverse size": 1 / np.sqrt(w * h + 4)}
    size = {"log length": np.log(w), "log width": np.log(h), "confidence": confidence}
    size |= {"slant": np.abs(sin), "slant of slim": np.abs(sin) * slim, "lying": cos * slim}
    features = {
        "x": shift,
        "y": shift,
        "length": size | {"inverse length": 1 / (w + 2)},
        "width": size | {"inverse width": 1 / (h + 2)},
        "angle": {
            "sin 4a": 2 * sin * cos,
            "sin 4a of slim": 2 * sin * cos * slim,
            "sin 2a": sin * slim,
        },
    }
    return {part: {**features[part], **extra.get(part, {})} for part in PARTS}


def fit_correction(
    boxes: Boxes, rectangles: Floats, labels: Boxes, extra: Mapping[str, Features] | None = None
) -> dict[str, Any]:
    """Learn how ``rectangles``, which stand for ``boxes`` with calibrated scores, miss the labels."""
    rows, wanted = examples(rectangles, boxes.group, boxes.score, labels)
    chosen = {
        part: {name: x[rows] for name, x in named.items()} for part, named in (extra or {}).items()
    }
    features, model = _features(rectangles[rows], boxes.score[rows], chosen), {}
    say = _say(wanted, boxes.group[rows])
    for part, error in zip(PARTS, residuals(rectangles[rows], wanted), strict=True):
        scale = 2.5 * float(np.median(np.abs(error))) + 1e-3 if len(error) else 1.0
        penalty = dict.fromkeys(features[part], PENALTY) | {"bias": 5.0}
        own = dict.fromkeys(features[part], CLASS_PENALTY) | {"bias": 15.0}
        model[part] = fit_by_class(
            features[part],
            error,
            boxes.label[rows],
            boxes.classes,
            robust(scale),
            penalty,
            own,
            say,
        )
    return model


def corrected(
    model: Mapping[str, Any],
    boxes: Boxes,
    rectangles: Floats,
    extra: Mapping[str, Features] | None = None,
) -> Floats:
    features = _features(rectangles, boxes.score, extra or {})
    by = np.stack(
        [
            predict_by_class(model[part], features[part], boxes.label, boxes.classes)
            for part in PARTS
        ]
    )
    return moved(rectangles, by.clip(-MOST, MOST))
