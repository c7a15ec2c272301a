"""Average precision, by 11 points and by area, as DOTA_devkit computes it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from obbstack.arrays import Floats, Ints, Mask, compiled
from obbstack.errors import InputError
from obbstack.evaluation.matching import HIT, IGNORED, THRESHOLDS, Matches, Outcomes, match
from obbstack.table import Boxes

METRICS = {"ap50": slice(0, 1), "ap75": slice(5, 6), "ap50_95": slice(None)}
VARIANTS = ("voc07", "area")


@compiled
def _average_precision(
    outcome: Outcomes, live: Mask, scene: Ints, repeats: Floats, objects: float
) -> Floats:
    """Return ``(thresholds, variants)`` for one class, counting each scene ``repeats`` times.

    Only ``live`` rows may be other than false.
    """
    result = np.zeros((outcome.shape[1], 2))
    # Most boxes are false at every threshold, and need be counted only once.
    rows, misses_before = np.empty(len(outcome), np.int64), np.empty(len(outcome))
    count, misses = 0, 0.0
    for i in range(len(outcome)):
        rows[count], misses_before[count] = i, misses
        misses += repeats[scene[i]] * (not live[i])
        count += live[i] and repeats[scene[i]] > 0
    found, precision = np.zeros(count + 2), np.empty(count + 2)
    for t in range(outcome.shape[1]):
        hits, judged = 0, 0.0
        for k in range(count):
            i = rows[k]
            weight = repeats[scene[i]] * (outcome[i, t] != IGNORED)
            judged += weight
            # Written always and kept for a hit: the branch could not be predicted.
            found[hits + 1] = found[hits] + weight
            precision[hits + 1] = found[hits + 1] / (judged + misses_before[k])
            hits += outcome[i, t] == HIT
        highest, level = 0.0, 10
        for k in range(hits, 0, -1):
            # The products k * 0.1 are the devkit's own: a recall of exactly 3/10 misses its level.
            while level * 0.1 > found[k] / objects:
                result[t, 0] += highest
                level -= 1
            highest = max(highest, precision[k])
            result[t, 1] += highest * (found[k] - found[k - 1])
        result[t, 0] += highest * (level + 1)
    return result / np.array([11, objects])  # divided last, so that a perfect score is exactly 1


def average_precision(labels: Boxes, matches: Matches, repeats: Floats | None = None) -> Floats:
    """Return ``(classes, thresholds, variants)``, NaN for a class with no object to find."""
    repeats = np.ones(len(labels.scenes)) if repeats is None else repeats
    objects = np.bincount(
        labels.label, repeats[labels.scene] * ~labels.difficult, len(labels.classes)
    )
    result = np.full((len(objects), len(THRESHOLDS), len(VARIANTS)), np.nan)
    for k in np.flatnonzero(objects):
        rows = slice(*matches.class_starts[k : k + 2])
        result[k] = _average_precision(
            matches.outcome[rows], matches.live[rows], matches.scene[rows], repeats, objects[k]
        )
    return result


def summarise(ap: Floats) -> dict[str, dict[str, float]]:
    """Name the figures of one ``(thresholds, variants)`` array."""
    return {
        metric: dict(zip(VARIANTS, ap[rows].mean(0).tolist(), strict=True))
        for metric, rows in METRICS.items()
    }


@dataclass(frozen=True)
class Evaluation:
    """AP as fractions, indexed as ``mean["ap50"]["area"]`` or ``classes["ship"]["ap75"]["voc07"]``."""

    mean: dict[str, dict[str, float]]
    classes: dict[str, dict[str, dict[str, float]]]
    objects: dict[str, int]
    classes_without_labels: list[str]
    scenes_without_labels: list[str]

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


def evaluate(labels: Boxes, detections: Boxes) -> Evaluation:
    """Score detections on the labels' scenes. Classes with nothing to find stay out of the mean."""
    if labels.difficult.all():
        raise InputError("the labels hold no object to find in these scenes and classes")
    labels = labels.recode(sorted(labels.scenes), sorted(labels.classes))
    ap = average_precision(labels, match(labels, detections.recode(labels.scenes, labels.classes)))
    objects = np.bincount(labels.label[~labels.difficult], minlength=len(ap)).tolist()
    scored = {name: k for k, name in enumerate(labels.classes) if objects[k]}
    return Evaluation(
        mean=summarise(np.nanmean(ap, axis=0)),
        classes={name: summarise(ap[k]) for name, k in scored.items()},
        objects={name: objects[k] for name, k in scored.items()},
        classes_without_labels=sorted({*labels.classes, *detections.classes} - set(scored)),
        scenes_without_labels=sorted(set(detections.scenes) - set(labels.scenes)),
    )
