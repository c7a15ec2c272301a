"""The outline of a mask."""

from collections.abc import Sequence

import numpy as np

from obbstack.arrays import Floats, Ints


def pixel_corners(x: Ints, y: Ints) -> Floats:
    pixels = np.stack([x, y], axis=1).astype(np.float64)
    return np.concatenate([pixels + corner for corner in ((0, 0), (1, 0), (1, 1), (0, 1))])


def run_outline(runs: Sequence[int], line_length: int) -> Floats:
    """Return ``(along, line)`` points whose hull holds the set pixels; runs start with unset ones."""
    ends = np.cumsum(runs)
    first, last = ends[:-1:2], ends[1::2] - 1
    first, last = first[last >= first], last[last >= first]
    # A run that wraps also reaches both edges.
    wraps = last // line_length > first // line_length
    breaks = np.r_[first[wraps] // line_length + 1, last[wraps] // line_length] * line_length
    line, along = np.divmod(np.r_[first, last, breaks, breaks - 1], line_length)
    return pixel_corners(along, line)
