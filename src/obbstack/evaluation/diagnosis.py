"""What kind each error is, and how much AP50 each kind costs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from obbstack.arrays import Floats, Ints, Mask
from obbstack.evaluation.intervals import area_metrics
from obbstack.evaluation.matching import FALSE, HIT, IGNORED, Matches, best_labels, match
from obbstack.geometry.overlap import areas, paired_iou
from obbstack.geometry.rectangles import to_corners, to_rectangles
from obbstack.table import Boxes

KINDS = ("background", "duplicate", "poor box", "wrong angle", "wrong class", "missed")
BACKGROUND, DUPLICATE, POOR_BOX, WRONG_ANGLE, WRONG_CLASS, MISSED = range(6)
NO_ERROR = -1
SIZES = {"under 32 px": (0, 32), "32 to 96 px": (32, 96), "over 96 px": (96, np.inf)}
NEAR = 0.1  # the IoU from which a false box is taken to mean an object


def _with_sentinel(values: Any, last: Any) -> Any:
    """Let the index -1, which means no label, be looked up."""
    return np.append(values, last)


@dataclass(frozen=True)
class Diagnosis:
    """``boxes`` are in the order of ``matches``; ``meant`` is the label behind each, or -1."""

    labels: Boxes
    boxes: Boxes
    matches: Matches
    kind: Ints
    meant: Ints
    threshold: float  # the score of the best F1

    @property
    def hit(self) -> Mask:
        return self.matches.outcome[:, 0] == HIT

    @property
    def sure(self) -> Mask:
        return self.boxes.score >= self.threshold

    def unfound(self, rows: Mask) -> Mask:
        """The objects that none of these boxes means."""
        return (
            np.bincount(self.meant[rows] + 1, minlength=len(self.labels) + 1)[1:] == 0
        ) & ~self.labels.difficult

    def _ap_without(self, kind: int, low: float, high: float) -> float:
        """AP50 with one kind of error mended: a near miss becomes a hit where its object is free."""
        labels, boxes = self.labels, self.boxes
        size = np.sqrt(areas(labels.corners))
        if kind == MISSED:
            gone = self.unfound(np.ones(len(boxes), bool)) & (size >= low) & (size < high)
            return float(area_metrics(labels.take(~gone), self.matches)[0])
        own = np.where(
            self.meant >= 0, _with_sentinel(size, 0)[self.meant], np.sqrt(areas(boxes.corners))
        )
        rows = np.flatnonzero((self.kind == kind) & (own >= low) & (own < high))
        outcome, label = self.matches.outcome.copy(), boxes.label.copy()
        outcome[rows] = IGNORED
        rows = rows[_with_sentinel(self.unfound(self.hit), False)[self.meant[rows]]]
        rows = rows[np.argsort(-boxes.score[rows], kind="stable")]
        rows = rows[np.unique(self.meant[rows], return_index=True)[1]]
        outcome[rows], label[rows] = HIT, labels.label[self.meant[rows]]
        order = np.lexsort((-boxes.score, label)) if kind == WRONG_CLASS else np.arange(len(boxes))
        starts = np.searchsorted(label[order], np.arange(len(labels.classes) + 1))
        mended = replace(
            self.matches, scene=boxes.scene[order], outcome=outcome[order], class_starts=starts
        )
        return float(area_metrics(labels, mended)[0])

    def costs(self) -> dict[str, dict[str, float]]:
        """For each kind: its count at the threshold, and the AP50 that it costs, also by size."""
        base, spans = area_metrics(self.labels, self.matches)[0], {"all": (0, np.inf), **SIZES}
        counts = [
            *(int(((self.kind == k) & self.sure).sum()) for k in range(MISSED)),
            int(self.unfound(self.sure).sum()),
        ]
        return {
            name: {"count": counts[k]}
            | {size: max(0.0, self._ap_without(k, *span) - base) for size, span in spans.items()}
            for k, name in enumerate(KINDS)
        }

    def confusion(self) -> Ints:
        """Labelled class by detected class at the threshold; the last row and column are 'none'."""
        count = len(self.labels.classes)
        rows = self.sure & (self.matches.outcome[:, 0] != IGNORED)
        placed = self.hit | (self.kind == WRONG_CLASS)
        truth = np.where(placed, _with_sentinel(self.labels.label, count)[self.meant], count)
        matrix = np.zeros((count + 1, count + 1), np.int64)
        np.add.at(matrix, (truth[rows], self.boxes.label[rows]), 1)
        matrix[:count, count] = np.bincount(
            self.labels.label[self.unfound(rows & placed)], minlength=count
        )
        return matrix


def best_threshold(
    score: Floats,
    hit: Floats,
    objects: int,
    precision: float | None = None,
    recall: float | None = None,
) -> tuple[float, float, float]:
    """Return the cut with the best F1, or the best that meets a target, with its precision and recall."""
    if not hit.any():
        return 0.5, 0.0, 0.0
    order = np.argsort(-score, kind="stable")
    score, hits = np.append(score[order], -1e-9), hit[order].cumsum()
    ends = np.flatnonzero(score[:-1] > score[1:])  # a cut cannot part equal scores
    precisions, recalls = hits[ends] / (ends + 1), hits[ends] / objects
    if precision is not None:
        cut = (recalls * (precisions >= min(precision, precisions.max()))).argmax()
    elif recall is not None:
        cut = (recalls >= min(recall, recalls.max())).argmax()
    else:
        cut = (hits[ends] / (ends + 1 + objects)).argmax()
    return (
        float(score[ends[cut] : ends[cut] + 2].mean()),
        float(precisions[cut]),
        float(recalls[cut]),
    )


def diagnose(labels: Boxes, detections: Boxes) -> Diagnosis:
    detections = detections.recode(labels.scenes, labels.classes)
    matches = match(labels, detections)
    boxes, false = detections.take(matches.row), matches.outcome[:, 0] == FALSE
    near, _ = best_labels(boxes.corners, boxes.group, labels, NEAR)
    other, _ = best_labels(
        boxes.corners, boxes.scene, replace(labels, classes=("any",), label=0 * labels.label)
    )
    close, turned = np.flatnonzero(false & (near >= 0)), np.zeros(len(boxes), bool)
    rectangles = to_rectangles(boxes.corners[close])
    rectangles[:, 4] = to_rectangles(labels.corners[near[close]])[:, 4]
    turned[close] = paired_iou(to_corners(rectangles), labels.corners[near[close]]) > 0.5
    cases = [~false, matches.best >= 0, other >= 0, turned, near >= 0]
    kind = np.select(cases, [NO_ERROR, DUPLICATE, WRONG_CLASS, WRONG_ANGLE, POOR_BOX], BACKGROUND)
    judged = matches.outcome[:, 0] != IGNORED
    threshold, *_ = best_threshold(
        boxes.score[judged], (~false[judged]).astype(float), int((~labels.difficult).sum())
    )
    return Diagnosis(
        labels, boxes, matches, kind, np.where(kind == WRONG_CLASS, other, near), threshold
    )
