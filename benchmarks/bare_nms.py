"""Stands in for `training.found.suppressed` where numba is missing, on the models' own geometry.

Interpreted, the product's loops would take longer than the network. This gives the same result for
rectangles, and takes any other outline for the rectangle through the middles of its sides.
"""

import numpy as np
import torch

from obbstack.detectors.boxes import align, rotated_iou, to_corners
from obbstack.geometry.averaging import number_clusters
from obbstack.settings import Inference
from obbstack.training.found import Found


def _rectangles(corners: np.ndarray) -> torch.Tensor:
    a, b, c, d = corners.view(complex)[..., 0].T
    centre, along, across = (a + b + c + d) / 4, (b - a + c - d) / 2, (d - a + c - b) / 2
    parts = centre.real, centre.imag, abs(along), abs(across), np.angle(along)
    return torch.from_numpy(np.stack(parts, 1))


def _touching(corners: np.ndarray, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pair the boxes of a group whose envelopes meet, by sweeping the groups laid side by side."""
    x, y = np.ascontiguousarray(corners.T)
    x = x + group * (np.ptp(x) + 1)
    left, top, bottom = x.min(0), y.min(0), y.max(0)
    order, rows = np.argsort(left), np.arange(len(left))
    later = np.searchsorted(left[order], x.max(0)[order], "right") - rows - 1
    i = order.repeat(later)
    j = order[np.arange(len(i)) + (rows + 1 + later - later.cumsum()).repeat(later)]
    meet = (top[i] < bottom[j]) & (top[j] < bottom[i])
    return i[meet], j[meet]


def _leaders(count: int, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    alive = np.ones(count, bool)
    while True:
        leader = np.arange(count)
        np.minimum.at(leader, worse[alive[better]], better[alive[better]])
        before, alive = alive, leader == np.arange(count)
        if (alive == before).all():
            return leader


def suppressed(found: Found, settings: Inference) -> Found:
    if not len(found.score):
        return found
    found = found.take(np.argsort(-found.score, kind="stable"))
    boxes, (i, j) = _rectangles(found.corners), _touching(found.corners, found.group)
    first, second = (boxes.float().index_select(0, torch.from_numpy(rows)) for rows in (i, j))
    over = rotated_iou(first, second).numpy() > settings.nms_iou
    leader = _leaders(len(boxes), np.minimum(i, j)[over], np.maximum(i, j)[over])
    kept, cluster = number_clusters(leader)
    if not settings.box_voting:
        return found.take(kept)
    w, h, turn = align(boxes, reference := boxes[leader, 4])
    columns = boxes[:, 0], boxes[:, 1], w, h, reference + turn
    sums = np.stack([np.bincount(cluster, found.score * x.numpy()) for x in columns], 1)
    mean = torch.from_numpy(sums / np.bincount(cluster, found.score)[:, None])
    return found.take(kept)._replace(corners=to_corners(mean).numpy())
