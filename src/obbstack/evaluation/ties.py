"""IoUs that equal a threshold, rounded as DOTA's evaluator rounds them.

Whole-pixel labels and one-decimal detections give an IoU of exactly 0.5 or 0.75 about twice in
100,000 boxes, and then rounding alone decides the hit. DOTA_devkit sums signed triangles about the
image's origin. Doing the same sums for these pairs gives the benchmark's own verdict.
"""

import numpy as np

from obbstack.arrays import Floats, compiled

ZERO = 1e-8  # the devkit takes a smaller cross product for none


@compiled
def _turn(o: complex, a: complex, b: complex) -> float:
    return (a.real - o.real) * (b.imag - o.imag) - (b.real - o.real) * (a.imag - o.imag)


@compiled
def _sign(value: float) -> int:
    return int(value > ZERO) - int(value < -ZERO)


@compiled
def _area(outline: list[complex]) -> float:
    total = 0.0
    for k, point in enumerate(outline):
        total += _turn(0j, point, outline[(k + 1) % len(outline)])
    return total / 2


@compiled
def _left_part(outline: list[complex], start: complex, end: complex) -> list[complex]:
    part = outline[:0]
    for k, point in enumerate(outline):
        following = outline[(k + 1) % len(outline)]
        here, there = _turn(start, end, point), _turn(start, end, following)
        if _sign(here) > 0:
            part.append(point)
        if _sign(here) != _sign(there):
            x = (point.real * there - following.real * here) / (there - here)
            part.append(complex(x, (point.imag * there - following.imag * here) / (there - here)))
    return [p for k, p in enumerate(part) if k == 0 or abs(p - part[k - 1]) > ZERO]


@compiled
def _outline(corners: Floats) -> list[complex]:
    outline = [complex(corners[k, 0], corners[k, 1]) for k in range(4)]
    return outline if _area(outline) >= 0 else outline[::-1]


@compiled
def devkit_iou(labels: Floats, detections: Floats) -> Floats:
    """IoU of each label with the detection in the same row."""
    result = np.empty(len(labels))
    for row in range(len(labels)):
        first, second, shared = _outline(labels[row]), _outline(detections[row]), 0.0
        for i in range(4):
            for j in range(4):
                a, b, c, d = first[i], first[(i + 1) % 4], second[j], second[(j + 1) % 4]
                own, other = _sign(_turn(0j, a, b)), _sign(_turn(0j, c, d))
                wedge = [0j, a, b] if own > 0 else [0j, b, a]
                c, d = (c, d) if other > 0 else (d, c)
                for start, end in ((0j, c), (c, d), (d, 0j)):
                    wedge = _left_part(wedge, start, end)
                shared += own * other * abs(_area(wedge))
        result[row] = shared / (_area(first) + _area(second) - shared)
    return result
