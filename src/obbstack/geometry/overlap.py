"""Areas and exact intersections of simple quadrilaterals, concave ones included."""

import numpy as np

from obbstack.arrays import Floats, compiled, inner

SCRATCH = (2, 24, 2)  # two outlines; four cuts of a concave quadrilateral leave at most 19 corners


@inner
def signed_area(corners: Floats, i: int) -> float:
    """Half the cross product of the diagonals, which keeps its digits at map coordinates."""
    ax, ay = corners[i, 2, 0] - corners[i, 0, 0], corners[i, 2, 1] - corners[i, 0, 1]
    bx, by = corners[i, 3, 0] - corners[i, 1, 0], corners[i, 3, 1] - corners[i, 1, 1]
    return float(ax * by - ay * bx) / 2


@compiled
def areas(corners: Floats) -> Floats:
    result = np.empty(len(corners))
    for i in range(len(corners)):
        result[i] = abs(signed_area(corners, i))
    return result


@inner
def _clipped_area(
    subject: Floats, i: int, window: Floats, j: int, first: int, sides: int, scratch: Floats
) -> float:
    """Area of a subject inside the convex outline of ``sides`` corners of a window."""
    winding = 1.0 if signed_area(window, j) > 0 else -1.0
    x0, y0 = window[j, first, 0], window[j, first, 1]
    for k in range(4):
        scratch[0, k, 0], scratch[0, k, 1] = subject[i, k, 0] - x0, subject[i, k, 1] - y0
    count, ax, ay = 4, 0.0, 0.0
    for side in range(sides):
        end = (first + side + 1) & 3 if side + 1 < sides else first
        bx, by = window[j, end, 0] - x0, window[j, end, 1] - y0
        dx, dy = (bx - ax) * winding, (by - ay) * winding
        source, kept = side & 1, 0
        px, py = scratch[source, count - 1, 0], scratch[source, count - 1, 1]
        before = dx * (py - ay) - dy * (px - ax)
        for k in range(count):
            x, y = scratch[source, k, 0], scratch[source, k, 1]
            depth = dx * (y - ay) - dy * (x - ax)
            # Write always and advance conditionally: these branches cannot be predicted.
            t = before / (before - depth)
            scratch[1 - source, kept, 0] = px + t * (x - px)
            scratch[1 - source, kept, 1] = py + t * (y - py)
            kept += (before >= 0) != (depth >= 0)
            scratch[1 - source, kept, 0], scratch[1 - source, kept, 1] = x, y
            kept += depth >= 0
            px, py, before = x, y, depth
        if kept < 3:
            return 0.0
        count, ax, ay = kept, bx, by
    last, total = sides & 1, 0.0
    px, py = scratch[last, count - 1, 0], scratch[last, count - 1, 1]
    for k in range(count):
        x, y = scratch[last, k, 0], scratch[last, k, 1]
        total += px * y - py * x
        px, py = x, y
    return abs(total) / 2


@inner
def intersection(first: Floats, i: int, second: Floats, j: int, scratch: Floats) -> float:
    """Area shared by ``first[i]`` and ``second[j]``; ``scratch`` has the shape ``SCRATCH``."""
    area = signed_area(second, j)
    most = min(abs(area), abs(signed_area(first, i)))
    if not most > 0:
        return 0.0
    for k in range(4):
        x, y = second[j, k, 0], second[j, k, 1]
        after, before = (k + 1) & 3, (k + 3) & 3
        turn = (second[j, after, 0] - x) * (second[j, before, 1] - y) - (
            second[j, after, 1] - y
        ) * (second[j, before, 0] - x)
        if turn * area < 0:  # concave: the diagonal from this corner leaves two triangles
            shared = _clipped_area(first, i, second, j, k, 3, scratch)
            return min(shared + _clipped_area(first, i, second, j, (k + 2) & 3, 3, scratch), most)
    return min(_clipped_area(first, i, second, j, 0, 4, scratch), most)


@compiled
def paired_intersections(first: Floats, second: Floats) -> Floats:
    """Area shared by each row of ``first`` and the same row of ``second``."""
    scratch, shared = np.empty(SCRATCH), np.empty(len(first))
    for i in range(len(first)):
        shared[i] = intersection(first, i, second, i, scratch)
    return shared


def paired_iou(first: Floats, second: Floats) -> Floats:
    """IoU of each row of ``first`` with the same row of ``second``; 0 for boxes of no area."""
    shared = paired_intersections(first, second)
    union = areas(first) + areas(second) - shared
    return np.divide(shared, union, out=shared, where=union > 0)
