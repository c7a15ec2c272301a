"""Conversions between corners and rectangles."""

import math

import numpy as np

from obbstack.arrays import Floats, Mask, compiled, inner

TIE = 1e-3  # rectangles whose areas differ by less than this share may be taken as equally small


@compiled
def to_corners(rectangles: Floats) -> Floats:
    """Return each rectangle's corners, clockwise on screen."""
    corners = np.empty((len(rectangles), 4, 2))
    for i in range(len(rectangles)):
        cos, sin = math.cos(rectangles[i, 4]), math.sin(rectangles[i, 4])
        for k in range(4):
            along = rectangles[i, 2] * (0.5 if k == 1 or k == 2 else -0.5)
            across = rectangles[i, 3] * (0.5 if k >= 2 else -0.5)
            corners[i, k, 0] = rectangles[i, 0] + (along * cos - across * sin)
            corners[i, k, 1] = rectangles[i, 1] + (along * sin + across * cos)
    return corners


def outlines(x: Floats, y: Floats, width: Floats, height: Floats) -> Floats:
    """Return the corners of upright windows."""
    return to_corners(np.stack([x + width / 2, y + height / 2, width, height, 0.0 * x], axis=1))


@inner
def _cost(dx: float, dy: float, w: float, h: float) -> float:
    """The area of a rectangle on the edge ``dx, dy``. ``w, h`` are its sides times that length.

    Outlines often have two smallest rectangles, and neither corner order nor rounding may choose.
    So the longer edge wins, by a lopsided measure that also tells mirror images apart.
    """
    square, lopsided = dx * dx + dy * dy, dx * dx + 0.13 * dx * dy + 0.9 * dy * dy
    return w * h * (1 / square - TIE * lopsided / (w * w + h * h))


@compiled
def to_rectangles(corners: Floats) -> Floats:
    """Return the smallest enclosing rectangles, with ``w >= h`` and the angle in [0, pi)."""
    rectangles = np.empty((len(corners), 5))
    for i in range(len(corners)):
        x0, y0 = corners[i, 0, 0], corners[i, 0, 1]
        xs = (0.0, corners[i, 1, 0] - x0, corners[i, 2, 0] - x0, corners[i, 3, 0] - x0)
        ys = (0.0, corners[i, 1, 1] - y0, corners[i, 2, 1] - y0, corners[i, 3, 1] - y0)
        least, ux, uy, along, across, w, h = np.inf, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0
        # One side lies on a hull edge, which is an edge or, if concave, a diagonal.
        for a, b in ((0, 1), (1, 2), (2, 3), (3, 0), (0, 2), (1, 3)):
            dx, dy = xs[b] - xs[a], ys[b] - ys[a]
            p1, p2, p3 = xs[1] * dx + ys[1] * dy, xs[2] * dx + ys[2] * dy, xs[3] * dx + ys[3] * dy
            q1, q2, q3 = ys[1] * dx - xs[1] * dy, ys[2] * dx - xs[2] * dy, ys[3] * dx - xs[3] * dy
            p_low, p_high = min(0.0, p1, p2, p3), max(0.0, p1, p2, p3)
            q_low, q_high = min(0.0, q1, q2, q3), max(0.0, q1, q2, q3)
            cost = _cost(dx, dy, p_high - p_low, q_high - q_low)
            if cost < least:  # false for the NaN of a repeated corner
                least, ux, uy = cost, dx, dy
                along, across = (p_low + p_high) / 2, (q_low + q_high) / 2
                w, h = p_high - p_low, q_high - q_low
        square = ux * ux + uy * uy
        rectangles[i, 0] = x0 + (along * ux - across * uy) / square
        rectangles[i, 1] = y0 + (along * uy + across * ux) / square
        if w < h:
            w, h, ux, uy = h, w, -uy, ux
        angle = math.atan2(uy, ux)
        angle += math.pi if angle < 0 else 0.0
        length = math.sqrt(square)
        rectangles[i, 2], rectangles[i, 3] = w / length, h / length
        rectangles[i, 4] = angle if angle < math.pi else 0.0
    return rectangles


@compiled
def enclose(hull: Floats) -> Floats:
    """Return the corners of the smallest rectangle about a convex ring that turns from x to y."""
    count, points = len(hull), hull[:, 0] + 1j * hull[:, 1]
    furthest, reach = np.zeros(3, np.int64), np.zeros(3)
    least, corners = np.inf, np.full((4, 2), np.nan)
    for first in range(count):
        edge = points[(first + 1) % count] - points[first]
        # Rotating calipers: the corner that lies furthest out on each side only ever moves on.
        k, outward = first, edge
        for side in range(3):
            k, facing = max(k, furthest[side]), outward.conjugate()
            while ((points[(k + 1) % count] - points[k % count]) * facing).real > 0:
                k += 1
            furthest[side], reach[side] = k, ((points[k % count] - points[first]) * facing).real
            outward *= 1j
        cost = _cost(edge.real, edge.imag, reach[0] + reach[2], reach[1])
        if cost < least:
            least = cost
            for k in range(4):
                offset = (reach[0] if k in (1, 2) else -reach[2]) + 1j * reach[1] * (k >= 2)
                corner = points[first] + offset / edge.conjugate()
                corners[k, 0], corners[k, 1] = corner.real, corner.imag
    return corners


@compiled
def align(w: float, h: float, angle: float, reference: float) -> tuple[float, float, float]:
    """Describe a rectangle as ``(w, h, turn)`` with the least turn from a reference direction.

    Pairing sides by direction rather than by length keeps near-squares from turning by 45 degrees
    when they are averaged.
    """
    quarters = math.floor((angle - reference) / (math.pi / 2) + 0.5)
    turn = angle - reference - quarters * (math.pi / 2)
    return (h, w, turn) if quarters % 2 else (w, h, turn)


@compiled
def _side(corners: Floats, i: int, a: int, b: int, c: int) -> float:
    x, y = corners[i, a, 0], corners[i, a, 1]
    return float(
        (corners[i, b, 0] - x) * (corners[i, c, 1] - y)
        - (corners[i, b, 1] - y) * (corners[i, c, 0] - x)
    )


@compiled
def untangle(corners: Floats) -> Mask:
    """Reorder, in place, corners whose outline crosses itself. Return which rows did."""
    crossed = np.zeros(len(corners), np.bool_)
    for i in range(len(corners)):
        for a, b, c, d in ((0, 1, 2, 3), (1, 2, 3, 0)):
            if (
                _side(corners, i, a, b, c) * _side(corners, i, a, b, d) < 0
                and _side(corners, i, c, d, a) * _side(corners, i, c, d, b) < 0
            ):
                for axis in range(2):
                    held = corners[i, b, axis]
                    corners[i, b, axis] = corners[i, c, axis]
                    corners[i, c, axis] = held
                crossed[i] = True
                break
    return crossed
