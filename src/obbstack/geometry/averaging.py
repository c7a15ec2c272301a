"""Weighted means of rectangles."""

import numpy as np

from obbstack.arrays import Floats, Ints, compiled
from obbstack.geometry.rectangles import align


@compiled
def average_rectangles(rectangles: Floats, weight: Floats, cluster: Ints, count: int) -> Floats:
    """Average the rectangles of each of ``count`` clusters, about its heaviest one's direction.

    A cluster whose weights are all zero gets its first rectangle.
    """
    heaviest = np.full(count, -1, np.int64)
    for i, c in enumerate(cluster):
        if heaviest[c] < 0 or weight[i] > weight[heaviest[c]]:
            heaviest[c] = i
    mean, total = np.zeros((count, 5)), np.zeros(count)
    for i, c in enumerate(cluster):
        base = heaviest[c]
        w, h, turn = align(
            rectangles[i, 2], rectangles[i, 3], rectangles[i, 4], rectangles[base, 4]
        )
        mean[c, 0] += weight[i] * (rectangles[i, 0] - rectangles[base, 0])
        mean[c, 1] += weight[i] * (rectangles[i, 1] - rectangles[base, 1])
        mean[c, 2] += weight[i] * (w - rectangles[base, 2])
        mean[c, 3] += weight[i] * (h - rectangles[base, 3])
        mean[c, 4] += weight[i] * turn
        total[c] += weight[i]
    for c in range(count):
        for k in range(5):
            mean[c, k] = rectangles[heaviest[c], k] + (mean[c, k] / total[c] if total[c] else 0.0)
    return mean


def number_clusters(leader: Ints) -> tuple[Ints, Ints]:
    """Return the leaders' rows, and each box's cluster as an index into them."""
    leads = leader == np.arange(len(leader))
    return np.flatnonzero(leads), (np.cumsum(leads) - 1)[leader]
