"""Fusing millions of boxes a part at a time, so that the working arrays stay small."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from obbstack.ensemble.pool import Pool
from obbstack.table import Boxes, concatenate

BOXES_AT_ONCE = 400_000
MARGIN = 3  # of ground that a strip also sees, in lengths of a very large box
Fuse = Callable[[Pool], Boxes]


def _by_strips(fuse: Fuse, pool: Pool, scene: int) -> Iterator[Boxes]:
    own, x = pool.boxes.scene == scene, pool.boxes.corners[..., 0]
    left, right = x.min(1), x.max(1)
    margin, count = MARGIN * np.quantile((right - left)[own], 0.999), -(-own.sum() // BOXES_AT_ONCE)
    edges = np.unique(np.quantile(left[own], np.arange(1, count) / count))
    for low, high in pairwise([-np.inf, *edges, np.inf]):
        fused = fuse(pool.take(own & (right > low - margin) & (left < high + margin)))
        middle = fused.corners[..., 0].mean(1)
        yield fused.take((middle >= low) & (middle < high))


def in_batches(fuse: Fuse, pool: Pool) -> Boxes:
    """Scenes are independent. One that is too large alone is fused in overlapping strips."""
    if len(pool.boxes) <= 2 * BOXES_AT_ONCE:
        return fuse(pool)
    counts = np.bincount(pool.boxes.scene)
    huge = counts > 2 * BOXES_AT_ONCE
    batch = np.where(huge, -1, (counts * ~huge).cumsum() // BOXES_AT_ONCE)
    parts = [fuse(pool.take(batch[pool.boxes.scene] == k)) for k in np.unique(batch[~huge])]
    parts += [
        part for scene in np.flatnonzero(huge).tolist() for part in _by_strips(fuse, pool, scene)
    ]
    return concatenate(parts).recode(pool.boxes.scenes, pool.boxes.classes)
