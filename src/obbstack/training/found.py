"""Detections in tiles, once they are on the host: NMS, and the fusion of views."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from obbstack.arrays import Floats, Ints
from obbstack.geometry.averaging import average_rectangles, number_clusters
from obbstack.geometry.neighbours import leaders, suppress
from obbstack.geometry.overlap import areas
from obbstack.geometry.rectangles import to_corners, to_rectangles, untangle
from obbstack.settings import Inference

VIEW_IOU = 0.4


class Found(NamedTuple):
    """Detections in tile pixels."""

    tile: Ints
    label: Ints
    score: Floats
    corners: Floats

    def take(self, rows: Ints) -> "Found":
        return Found(self.tile[rows], self.label[rows], self.score[rows], self.corners[rows])

    @property
    def group(self) -> Ints:
        return self.tile * (self.label.max(initial=0) + 1) + self.label


def join(parts: Iterable[Found]) -> Found:
    nothing = Found(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty((0, 4, 2)))
    return Found(*(np.concatenate(column) for column in zip(nothing, *parts, strict=True)))


def _averaged(found: Found, cluster: Ints, count: int) -> Floats:
    return to_corners(average_rectangles(to_rectangles(found.corners), found.score, cluster, count))


def suppressed(found: Found, settings: Inference) -> Found:
    corners = found.corners.copy()
    untangle(corners)
    found = found._replace(corners=corners).take(np.flatnonzero(areas(corners) > 0))
    leader, _ = leaders(found.corners, found.score, found.group, settings.nms_iou)
    kept, cluster = number_clusters(leader)
    if not settings.box_voting:
        return found.take(kept)
    return found.take(kept)._replace(corners=_averaged(found, cluster, len(kept)))


def with_long_objects(found: Found, halved: Found, least: float, iou: float) -> Found:
    """Add the long boxes that were found at half size. Of two boxes on one object the surer stays."""
    halved = halved._replace(corners=2 * halved.corners)
    long = to_rectangles(halved.corners)[:, 2] >= least
    both = join([found, halved.take(np.flatnonzero(long))])
    return both.take(suppress(both.corners, both.score, both.group, iou))


def fuse_views(views: list[Found], floor: float) -> Found:
    """Average boxes and scores over the views; a view that saw nothing counts as zero."""
    if len(views) == 1:
        return views[0]
    pooled = join(views)
    view = np.repeat(np.arange(len(views)), [len(found.score) for found in views])
    leader, _ = leaders(pooled.corners, pooled.score, pooled.group, VIEW_IOU, view)
    kept, cluster = number_clusters(leader)
    score = np.bincount(cluster, pooled.score, len(kept)) / len(views)
    fused = pooled.take(kept)._replace(score=score, corners=_averaged(pooled, cluster, len(kept)))
    return fused.take(np.flatnonzero(score >= floor))
