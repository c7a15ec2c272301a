"""What a fused box's neighbours and scene say about it."""

import numpy as np

from obbstack.arrays import Floats, Ints
from obbstack.ensemble.corrections import residuals
from obbstack.ensemble.linear import Features
from obbstack.geometry.neighbours import overlapping_pairs
from obbstack.geometry.overlap import areas
from obbstack.geometry.rectangles import to_corners
from obbstack.table import Boxes

CONFIDENT = 0.15  # fainter boxes are too many, and say too little about their neighbours
REACH = 3.0  # neighbours meet when both are drawn this many times as large


def _confident_pairs(
    corners: Floats, group: Ints, score: Floats, min_iou: float
) -> tuple[Ints, Ints, Floats]:
    """Pair every box with the other, confident boxes that it overlaps."""
    sure = np.flatnonzero(score > CONFIDENT)
    i, j, iou = overlapping_pairs(corners, group, corners[sure], group[sure], min_iou)
    other = i != sure[j]
    return i[other], sure[j[other]], iou[other]


def _sum(index: Ints, values: Floats, count: int) -> Floats:
    return np.bincount(index, values, count).astype(np.float64, copy=False)


def _largest(index: Ints, values: Floats, count: int) -> Floats:
    result = np.zeros(count)
    np.maximum.at(result, index, values)
    return result


def likeness(boxes: Boxes, rectangles: Floats) -> tuple[dict[str, Features], dict[str, Floats]]:
    """Compare each box with its class's boxes nearby: parked rows share a size and a heading.

    Returns features for correcting its geometry, and for scoring it.
    """
    count, grown = len(boxes), rectangles * [1, 1, REACH, REACH, 1]
    i, j, iou = _confident_pairs(to_corners(grown), boxes.group, boxes.score, 0.03)
    apart = iou < 0.75  # the rest are second boxes on the same object
    i, j = i[apart], j[apart]
    _, _, length, width, turn = residuals(rectangles[i], rectangles[j])
    alike = boxes.score[j] * np.exp(-(length**2 + width**2) / 0.18 - turn**2 / 0.08)
    support = _sum(i, alike, count)
    pulls = {"length": length, "width": width, "angle": turn}
    geometry: dict[str, Features] = {
        part: {"neighbours": _sum(i, alike * pull, count) / (support + 0.5)}
        for part, pull in pulls.items()
    }
    return geometry, {
        "like neighbours": np.log1p(support),
        "neighbours": np.log1p(_sum(i, boxes.score[j], count)),
    }


def rivalry(boxes: Boxes) -> dict[str, Floats]:
    """Measure how far better boxes, of the same class or another, already cover each one."""
    count, score, area = len(boxes), boxes.score, areas(boxes.corners)
    i, j, iou = _confident_pairs(boxes.corners, boxes.scene, score, 0.02)
    same = boxes.label[i] == boxes.label[j]
    better = (score[j] > score[i]) | ((score[j] == score[i]) & (j < i))
    covered = iou * (area[i] + area[j]) / (1 + iou) / np.minimum(area[i], area[j])
    above, other = same & better, ~same & (iou > 0.4)
    return {
        "overlap with better": _largest(i, above * iou * score[j], count),
        "nested with better": _largest(i, above * covered**2 * score[j], count),
        "duplicate of better": _largest(i, above * (iou > 0.35), count),
        "overlap with worse": _largest(i, (same & ~better) * iou * score[j], count),
        "other class": _largest(i, other * score[j], count),
        "other class ahead": _largest(i, other * (score[j] - score[i]), count),
    }


def scene_statistics(boxes: Boxes, rectangles: Floats) -> dict[str, Floats]:
    """Describe the other boxes of each box's scene and class."""
    score, (_, group) = boxes.score, np.unique(boxes.group, return_inverse=True)

    def others(values: Floats, by: Ints = group) -> Floats:
        return _sum(by, values, 0)[by] - values

    weight, size = score**2, np.log(rectangles[:, 2] * rectangles[:, 3]) / 2
    mass = np.maximum(others(weight), 0)
    unusual = (size * mass - others(weight * size)) / (mass + 0.5)
    return {
        "company": np.log1p(np.minimum(mass, 30)),  # capped, so that a huge scene is no outlier
        "any company": mass / (mass + 0.3),
        "scene confidence": mass / (np.maximum(others(score), 0) + 0.5),
        "class share": (mass + 0.1) / (np.maximum(others(weight, boxes.scene), 0) + 0.2),
        "larger than company": unusual.clip(0, 1.5),
        "smaller than company": (-unusual).clip(0, 1.5),
    }
