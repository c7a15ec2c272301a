"""The rectangle that stands in best for a free quadrilateral."""

import math

from obbstack.arrays import Floats, compiled
from obbstack.geometry.rectangles import to_rectangles


@compiled
def _match_moments(corners: Floats, rectangles: Floats) -> Floats:
    for i in range(len(corners)):
        cos, sin = math.cos(rectangles[i, 4]), math.sin(rectangles[i, 4])
        area = first_u = first_v = second_u = second_v = 0.0
        x, y = corners[i, 3, 0] - rectangles[i, 0], corners[i, 3, 1] - rectangles[i, 1]
        pu, pv = x * cos + y * sin, y * cos - x * sin
        for k in range(4):
            x, y = corners[i, k, 0] - rectangles[i, 0], corners[i, k, 1] - rectangles[i, 1]
            u, v = x * cos + y * sin, y * cos - x * sin
            cross = pu * v - u * pv
            area += cross / 2
            first_u, first_v = first_u + (pu + u) * cross / 6, first_v + (pv + v) * cross / 6
            second_u += (pu * pu + pu * u + u * u) * cross / 12
            second_v += (pv * pv + pv * v + v * v) * cross / 12
            pu, pv = u, v
        if not abs(area) > 1e-6 * rectangles[i, 2] ** 2:
            continue
        u, v = first_u / area, first_v / area
        ratio = math.sqrt((second_u / area - u * u) / (second_v / area - v * v))
        rectangles[i, 0] += u * cos - v * sin
        rectangles[i, 1] += u * sin + v * cos
        rectangles[i, 2] = math.sqrt(abs(area) * ratio)
        rectangles[i, 3] = math.sqrt(abs(area) / ratio)
    return rectangles


def equivalent_rectangles(corners: Floats) -> Floats:
    """Return rectangles with the quadrilaterals' areas, centroids and proportions.

    The enclosing rectangle gives the direction, but is too large to aim for: IoU is judged
    against the quadrilateral itself.
    """
    return _match_moments(corners, to_rectangles(corners))
