"""A hashed uniform grid that finds overlapping boxes without an N x M matrix."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from obbstack.arrays import Floats, Ints, compiled, inner
from obbstack.geometry.overlap import signed_area


class Grid(NamedTuple):
    bounds: Floats  # in the order of the buckets, so that neighbours share cache lines
    ids: Ints  # where each of those stood before
    starts: NDArray[np.int32]  # where each bucket begins in ``items``
    items: NDArray[np.int32]
    asked_by: NDArray[
        np.int32
    ]  # the last query that met each box, since a box sits in several buckets
    cells_per_unit: float
    row_stride: int


@compiled
def bounds_of(corners: Floats, rows: Ints) -> Floats:
    """Return ``left, top, right, bottom, area`` of the chosen rows."""
    bounds = np.empty((len(rows), 5))
    for k, i in enumerate(rows):
        for axis in range(2):
            a, b = corners[i, 0, axis], corners[i, 1, axis]
            c, d = corners[i, 2, axis], corners[i, 3, axis]
            bounds[k, axis], bounds[k, axis + 2] = min(a, b, c, d), max(a, b, c, d)
        bounds[k, 4] = abs(signed_area(corners, i))
    return bounds


@inner
def _cover(
    bounds: Floats, i: int, min_iou: float, per_unit: float, stride: int, buckets: int
) -> tuple[int, int, int]:
    """Return the first bucket under a box, and the rows and columns of cells that it covers.

    A partner above ``min_iou`` must reach some way inside, so the rim need not be searched.
    """
    width, height = bounds[i, 2] - bounds[i, 0], bounds[i, 3] - bounds[i, 1]
    rim = min(0.999 * min_iou * bounds[i, 4] / (width * height + 1e-300), 0.499)
    left = np.floor((bounds[i, 0] + rim * width) * per_unit)
    top = np.floor((bounds[i, 1] + rim * height) * per_unit)
    columns = np.floor((bounds[i, 2] - rim * width) * per_unit) - left + 1
    rows = np.floor((bounds[i, 3] - rim * height) * per_unit) - top + 1
    if not rows * columns < buckets:
        return 0, 1, buckets
    return int(top) * stride + int(left), int(rows), int(columns)


@compiled
def build_grid(bounds: Floats) -> Grid:
    count = len(bounds)
    sizes = np.empty(count)
    for i in range(count):
        sizes[i] = max(bounds[i, 2] - bounds[i, 0], bounds[i, 3] - bounds[i, 1])
    # Cells of the root-mean-square size keep the entries linear in the number of boxes. A giant
    # fills every bucket once whatever its size, so it must not inflate the cells.
    sample = sizes[:: max(1, count // 16)]
    giant = math.exp(np.log(sample + 1e-300).mean()) * math.sqrt(count) * 4
    total = 0.0
    for size in sizes:
        total += min(size, giant) ** 2
    per_unit = math.sqrt(count / total) / 1.25 if total > 0 else 1.0
    buckets = 1
    while buckets < 2 * count:
        buckets *= 2
    stride = int(min((bounds[:, 2].max() - bounds[:, 0].min()) * per_unit + 1, 0.382 * buckets)) | 1
    homes, firsts = np.empty(count, np.int64), np.zeros(buckets + 1, np.int64)
    for i in range(count):
        homes[i] = _cover(bounds, i, 0.0, per_unit, stride, buckets)[0] & (buckets - 1)
        firsts[homes[i] + 1] += 1
    firsts, ids, packed = np.cumsum(firsts), np.empty(count, np.int64), np.empty_like(bounds)
    for i, home in enumerate(homes):
        ids[firsts[home]] = i
        for k in range(5):
            packed[firsts[home], k] = bounds[i, k]
        firsts[home] += 1
    starts, items = np.zeros(buckets + 2, np.int32), np.empty(0, np.int32)
    for filling in range(2):  # count each bucket's entries, then place them
        for i in range(count):
            first, rows, columns = _cover(packed, i, 0.0, per_unit, stride, buckets)
            for row in range(rows):
                for column in range(columns):
                    bucket = (first + row * stride + column) & (buckets - 1)
                    if filling:
                        items[starts[bucket + 1]] = i
                    starts[bucket + 2 - filling] += 1
        if not filling:
            starts = np.cumsum(starts).astype(np.int32)
            items = np.empty(starts[-1], np.int32)
    return Grid(packed, ids, starts, items, np.full(count, -1, np.int32), per_unit, stride)


@inner
def candidates(grid: Grid, queries: Floats, i: int, min_iou: float, found: Ints) -> int:
    """Put in ``found`` the boxes whose IoU with query ``i`` could exceed ``min_iou``; count them.

    Queries must come in rising order of ``i``.
    """
    bounds, ids, starts, items, asked_by, per_unit, stride = grid
    buckets, count = len(starts) - 2, 0
    left, top, right, bottom = queries[i, 0], queries[i, 1], queries[i, 2], queries[i, 3]
    area = queries[i, 4]
    first, rows, columns = _cover(queries, i, min_iou, per_unit, stride, buckets)
    for row in range(rows):
        for column in range(columns):
            bucket = (first + row * stride + column) & (buckets - 1)
            for slot in range(starts[bucket], starts[bucket + 1]):
                j = items[slot]
                width = max(min(right, bounds[j, 2]) - max(left, bounds[j, 0]), 0.0)
                height = max(min(bottom, bounds[j, 3]) - max(top, bounds[j, 1]), 0.0)
                most = min(width * height, area, bounds[j, 4]) * (1 + 1e-9)
                if most > min_iou * (area + bounds[j, 4] - most) and asked_by[j] != i:
                    found[count], asked_by[j] = ids[j], i
                    count += 1
    return count
