"""Groups of things that pairs link, directly or through others."""

import numpy as np

from obbstack.arrays import Ints


def components(count: int, first: Ints, second: Ints) -> Ints:
    """Return for each of ``count`` things the lowest number in its group."""
    root = np.arange(count)
    while (root[first] != root[second]).any():
        np.minimum.at(root, np.r_[first, second], root[np.r_[second, first]])
        root = root[root]  # halves the rounds that a long chain needs
    return root
