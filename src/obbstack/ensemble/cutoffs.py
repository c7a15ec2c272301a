"""From ranked detections to a map: probabilities, one box an object, and a threshold for each class."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from obbstack.arrays import Floats
from obbstack.ensemble.linear import apply_curve, sigmoid
from obbstack.ensemble.targets import FEWEST_HITS, fit_calibration, verdicts
from obbstack.geometry.neighbours import suppress
from obbstack.progress import log
from obbstack.table import Boxes

SAME_CLASS_IOU = 0.3
ANY_CLASS_IOU = 0.5  # high enough that a ship inside a harbour stays


def _one_per_object(boxes: Boxes) -> Boxes:
    boxes = boxes.take(suppress(boxes.corners, boxes.score, boxes.group, SAME_CLASS_IOU))
    return boxes.take(suppress(boxes.corners, boxes.score, boxes.scene, ANY_CLASS_IOU))


def _as_probabilities(boxes: Boxes, curve: Mapping[str, float]) -> Boxes:
    return replace(
        boxes, columns={**boxes.columns, "score": sigmoid(apply_curve(curve, boxes.score))}
    )


def threshold(
    score: Floats,
    hit: Floats,
    objects: int,
    precision: float | None,
    recall: float | None,
    name: str,
) -> float:
    """Return the cut with the best F1, or the one that keeps most while meeting a target."""
    if not hit.any():
        return 0.5
    order = np.argsort(-score, kind="stable")
    score, hits = np.append(score[order], 0.0), hit[order].cumsum()
    ends = np.flatnonzero(score[:-1] > score[1:])  # a cut cannot part equal scores
    precisions, recalls = hits[ends] / (ends + 1), hits[ends] / objects
    if precision is not None:
        met = precisions >= min(precision, precisions.max())
        cut = (recalls * met).argmax()
    elif recall is not None:
        cut = (recalls >= min(recall, recalls.max())).argmax()
    else:
        cut = (hits[ends] / (ends + 1 + objects)).argmax()
    if precisions[cut] < (precision or 0) or recalls[cut] < (recall or 0):
        log.warning(
            "%s: val reaches only precision %.2f at recall %.2f",
            name,
            precisions[cut],
            recalls[cut],
        )
    return float(score[ends[cut] : ends[cut] + 2].mean())


def fit_cutoffs(
    labels: Boxes, fused: Boxes, precision: float | None = None, recall: float | None = None
) -> dict[str, Any]:
    """Choose on labelled scenes. A class with few objects takes the threshold of all classes together."""
    boxes = _one_per_object(fused.recode(labels.scenes, labels.classes))
    curve = fit_calibration(labels, boxes)
    boxes = _as_probabilities(boxes, curve)
    rows, hit, _ = verdicts(labels, boxes)
    objects = np.bincount(labels.label[~labels.difficult], minlength=len(labels.classes))
    overall = threshold(boxes.score[rows], hit, objects.sum(), precision, recall, "all classes")
    thresholds = dict.fromkeys(labels.classes, overall)
    for k in np.flatnonzero(objects >= FEWEST_HITS):
        own, name = boxes.label[rows] == k, labels.classes[k]
        thresholds[name] = threshold(
            boxes.score[rows][own], hit[own], objects[k], precision, recall, name
        )
    return {"calibration": curve, "thresholds": thresholds}


def for_map(fused: Boxes, cutoffs: Mapping[str, Any]) -> Boxes:
    boxes = _as_probabilities(fused, cutoffs["calibration"])
    lowest = np.array([cutoffs["thresholds"].get(name, 0.5) for name in boxes.classes])
    return _one_per_object(boxes.take(boxes.score >= lowest[boxes.label]))
