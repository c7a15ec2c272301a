"""From ranked detections to a map: probabilities, one box an object, and a threshold for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obbstack.arrays import Mask
from obbstack.ensemble.targets import FEWEST_HITS, calibrated, fit_calibration, verdicts
from obbstack.evaluation.diagnosis import best_threshold
from obbstack.geometry.neighbours import suppress
from obbstack.progress import log
from obbstack.table import Boxes

SAME_CLASS_IOU = 0.3
ANY_CLASS_IOU = 0.5  # high enough that a ship inside a harbour stays


def _one_per_object(boxes: Boxes) -> Boxes:
    boxes = boxes.take(suppress(boxes.corners, boxes.score, boxes.group, SAME_CLASS_IOU))
    return boxes.take(suppress(boxes.corners, boxes.score, boxes.scene, ANY_CLASS_IOU))


def fit_cutoffs(
    labels: Boxes, fused: Boxes, precision: float | None = None, recall: float | None = None
) -> dict[str, Any]:
    """Choose on labelled scenes. A class with few objects takes the threshold of all classes together."""
    boxes = _one_per_object(fused.recode(labels.scenes, labels.classes))
    curve = fit_calibration(labels, boxes)
    boxes = calibrated(boxes, curve)
    rows, hit, _ = verdicts(labels, boxes)
    objects = np.bincount(labels.label[~labels.difficult], minlength=len(labels.classes))

    def cut(name: str, own: Mask, count: int) -> float:
        score, *reached = best_threshold(boxes.score[rows[own]], hit[own], count, precision, recall)
        if reached[0] < (precision or 0) or reached[1] < (recall or 0):
            log.warning("%s: val reaches only precision %.2f at recall %.2f", name, *reached)
        return score

    overall = cut("all classes", np.ones(len(rows), bool), objects.sum())
    thresholds = {
        name: cut(name, boxes.label[rows] == k, objects[k])
        if objects[k] >= FEWEST_HITS
        else overall
        for k, name in enumerate(labels.classes)
    }
    return {"calibration": curve, "thresholds": thresholds}


def for_map(fused: Boxes, cutoffs: Mapping[str, Any]) -> Boxes:
    boxes = calibrated(fused, cutoffs["calibration"])
    lowest = np.array([cutoffs["thresholds"].get(name, 0.5) for name in boxes.classes])
    return _one_per_object(boxes.take(boxes.score >= lowest[boxes.label]))
