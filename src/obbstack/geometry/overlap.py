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
def _load(corners: Floats, i: int, x0: float, y0: float, scratch: Floats) -> None:
    """Start an outline in the scratch, about an origin that is near enough to keep its digits."""
    for k in range(4):
        scratch[0, k, 0], scratch[0, k, 1] = corners[i, k, 0] - x0, corners[i, k, 1] - y0


@inner
def _clip(
    count: int,
    window: Floats,
    j: int,
    first: int,
    sides: int,
    x0: float,
    y0: float,
    scratch: Floats,
) -> int:
    """Cut the scratch's outline to a convex one of ``sides`` corners; return the corners left.

    Each side moves the outline to the scratch's other half.
    """
    winding = 1.0 if signed_area(window, j) > 0 else -1.0
    ax, ay = window[j, first, 0] - x0, window[j, first, 1] - y0
    for side in range(sides):
        if count < 3:
            return 0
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
        count, ax, ay = kept, bx, by
    return count


@inner
def _enclosed(scratch: Floats, half: int, count: int) -> float:
    if count < 3:
        return 0.0
    total, px, py = 0.0, scratch[half, count - 1, 0], scratch[half, count - 1, 1]
    for k in range(count):
        x, y = scratch[half, k, 0], scratch[half, k, 1]
        total += px * y - py * x
        px, py = x, y
    return abs(total) / 2


@inner
def _clipped_area(
    subject: Floats, i: int, window: Floats, j: int, first: int, sides: int, scratch: Floats
) -> float:
    """Area of a subject inside the convex outline of ``sides`` corners of a window."""
    x0, y0 = window[j, first, 0], window[j, first, 1]
    _load(subject, i, x0, y0, scratch)
    return _enclosed(scratch, sides & 1, _clip(4, window, j, first, sides, x0, y0, scratch))


@inner
def _dent(corners: Floats, i: int) -> int:
    """Return the corner at which an outline is concave, or -1."""
    area = signed_area(corners, i)
    for k in range(4):
        x, y = corners[i, k, 0], corners[i, k, 1]
        after, before = (k + 1) & 3, (k + 3) & 3
        turn = (corners[i, after, 0] - x) * (corners[i, before, 1] - y) - (
            corners[i, after, 1] - y
        ) * (corners[i, before, 0] - x)
        if turn * area < 0:
            return k
    return -1


@inner
def intersection(first: Floats, i: int, second: Floats, j: int, scratch: Floats) -> float:
    """Area shared by ``first[i]`` and ``second[j]``; ``scratch`` has the shape ``SCRATCH``."""
    most = min(abs(signed_area(second, j)), abs(signed_area(first, i)))
    if not most > 0:
        return 0.0
    k = _dent(second, j)
    if k < 0:
        return min(_clipped_area(first, i, second, j, 0, 4, scratch), most)
    # The diagonal from the dent leaves two triangles.
    shared = _clipped_area(first, i, second, j, k, 3, scratch)
    return min(shared + _clipped_area(first, i, second, j, (k + 2) & 3, 3, scratch), most)


@compiled
def hulls(corners: Floats) -> Floats:
    """Return convex hulls: a dent moves onto the next corner."""
    convex = corners.copy()
    for i in range(len(corners)):
        k = _dent(corners, i)
        if k >= 0:
            for axis in range(2):
                convex[i, k, axis] = corners[i, (k + 1) & 3, axis]
    return convex


@compiled
def iou_inside(first: Floats, second: Floats, frames: Floats) -> Floats:
    """IoU of each row's two boxes, counting only what lies in its frame. All must be convex."""
    scratch, iou = np.empty(SCRATCH), np.zeros(len(first))
    for i in range(len(first)):
        if signed_area(frames, i) == 0 or signed_area(second, i) == 0:
            continue
        x0, y0 = second[i, 0, 0], second[i, 0, 1]
        _load(first, i, x0, y0, scratch)
        count = _clip(4, frames, i, 0, 4, x0, y0, scratch)
        own = _enclosed(scratch, 0, count)
        shared = _enclosed(scratch, 0, _clip(count, second, i, 0, 4, x0, y0, scratch))
        if shared > 0:
            iou[i] = shared / (own + _clipped_area(second, i, frames, i, 0, 4, scratch) - shared)
    return iou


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
