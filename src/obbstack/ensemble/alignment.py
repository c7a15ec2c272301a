"""Bringing a trained member's boxes to its labels' own conventions.

Labels often sit half a pixel or more from the pixels that they mean, and flips in training average
that offset away. And a member learns enclosing rectangles, but is judged against looser outlines.
Both show on the training scenes, so they are measured there and val stays unseen.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from obbstack.ensemble.corrections import examples, rectangles_of, residuals
from obbstack.geometry.rectangles import to_corners, to_rectangles
from obbstack.table import Boxes

FEWEST_EXAMPLES = 30


def measure_alignment(found: Boxes, labels: Boxes) -> dict[str, Any] | None:
    """Return the median shift in scene pixels, and each class's median ratios of length and width."""
    found = found.recode(labels.scenes, labels.classes)
    rectangles = rectangles_of(found.corners)
    rows, wanted = examples(rectangles, found.group, found.score, labels)
    if len(rows) < FEWEST_EXAMPLES:
        return None
    ratios, label = np.exp(residuals(rectangles[rows], wanted)[2:4]).T, found.label[rows]
    own = (ratios[label == k] for k in range(len(labels.classes)))
    return {
        "shift": np.median(wanted[:, :2] - rectangles[rows, :2], axis=0).tolist(),
        "ratios": {
            name: np.median(each if len(each) >= FEWEST_EXAMPLES else ratios, axis=0).tolist()
            for name, each in zip(labels.classes, own, strict=True)
        },
    }


def aligned(boxes: Boxes, alignment: Mapping[str, Any] | None) -> Boxes:
    if alignment is None:
        return boxes
    rectangles = to_rectangles(boxes.corners)
    rectangles[:, :2] += alignment["shift"]
    ratios = np.array([alignment["ratios"].get(name, (1, 1)) for name in boxes.classes])
    rectangles[:, 2:4] *= ratios[boxes.label]
    return replace(boxes, corners=to_corners(rectangles))
