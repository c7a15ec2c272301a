"""Deciding which detections are hits."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from obbstack.arrays import Floats, Ints, Mask, compiled
from obbstack.evaluation.ties import devkit_iou
from obbstack.geometry.neighbours import overlapping_pairs
from obbstack.table import Boxes

THRESHOLDS = np.arange(50, 100, 5) / 100
TIE = 1e-10
IGNORED, FALSE, HIT = -1, 0, 1
Outcomes = NDArray[np.int8]


@compiled
def _best(count: int, box: Ints, label: Ints, iou: Floats) -> tuple[Ints, Floats]:
    best, highest = np.full(count, -1, np.int64), np.zeros(count)
    for k, i in enumerate(box):
        if iou[k] > highest[i] or (iou[k] == highest[i] and label[k] < best[i]):
            best[i], highest[i] = label[k], iou[k]
    return best, highest


def best_labels(
    corners: Floats, group: Ints, labels: Boxes, min_iou: float = 0.5
) -> tuple[Ints, Floats]:
    """Return the label that each box overlaps most, and the IoU; -1 and 0 if not above ``min_iou``.

    The first label wins a tie. Difficult labels take part.
    """
    pairs = overlapping_pairs(corners, group, labels.corners, labels.group, min_iou)
    return _best(len(corners), *pairs)


@compiled
def outcomes(best: Ints, iou: Floats, difficult: Mask, thresholds: Floats) -> Outcomes:
    """Judge ranked detections at each threshold. One whose label is taken gets no second choice."""
    result = np.zeros((len(best), len(thresholds)), np.int8)
    taken_to = np.zeros(len(difficult))  # a label is taken at every threshold below this IoU
    for i, label in enumerate(best):
        if label >= 0:
            for t, threshold in enumerate(thresholds):
                if iou[i] > threshold:
                    fresh = HIT if taken_to[label] <= threshold else FALSE
                    result[i, t] = IGNORED if difficult[label] else fresh
            taken_to[label] = max(taken_to[label], iou[i])
    return result


@compiled
def _order_ties(order: Ints, score: Floats, scene: Ints, label: Ints, classes: int) -> Ints:
    """Sort by class, and equal scores by scene and row, given the order by falling score."""
    starts = np.zeros(classes + 1, np.int64)
    for k in label:
        starts[k + 1] += 1
    starts, ranked, first = np.cumsum(starts), np.empty_like(order), 0
    for i in order:
        ranked[starts[label[i]]] = i
        starts[label[i]] += 1
    for end in range(1, len(order) + 1):
        head = ranked[first]
        if (
            end == len(order)
            or score[ranked[end]] != score[head]
            or label[ranked[end]] != label[head]
        ):
            if end - first > 1:
                tied = ranked[first:end]
                ranked[first:end] = np.sort(scene[tied] * len(order) + tied) % len(order)
            first = end
    return ranked


def rank(detections: Boxes) -> Ints:
    """Order rows by class, falling score, scene and row."""
    score = np.ascontiguousarray(detections.score)
    # NumPy's unstable sort is several times as fast as its stable one, and ties are few.
    order = np.argsort(-score)
    return _order_ties(order, score, detections.scene, detections.label, len(detections.classes))


@dataclass(frozen=True)
class Matches:
    """Detections in the order of `rank`, judged at ``THRESHOLDS``."""

    row: Ints
    scene: Ints
    score: Floats
    class_starts: Ints
    outcome: Outcomes
    best: Ints  # the label overlapped by more than 0.5, or -1

    @cached_property
    def live(self) -> Mask:
        """Which detections are other than false at some threshold."""
        return np.asarray((self.outcome != FALSE).any(1))


def match(labels: Boxes, detections: Boxes) -> Matches:
    """Judge detections that index the same scenes and classes as the labels."""
    best, iou = best_labels(detections.corners, detections.group, labels, 0.5 - TIE)
    tied = np.flatnonzero(
        (best >= 0) & (iou < 0.99) & (np.abs(iou - np.round(20 * iou) / 20) < TIE)
    )
    if len(tied):
        rounded = devkit_iou(labels.corners[best[tied]], detections.corners[tied])
        iou[tied] = np.where(
            np.abs(rounded - iou[tied]) < 1e-4, rounded, iou[tied]
        )  # unless it is just wrong
        best[iou <= 0.5] = -1
    row = rank(detections)
    starts = np.searchsorted(detections.label[row], np.arange(len(labels.classes) + 1))
    outcome = outcomes(best[row], iou[row], labels.difficult, THRESHOLDS)
    return Matches(row, detections.scene[row], detections.score[row], starts, outcome, best[row])
