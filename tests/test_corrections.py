import numpy as np
import pytest
from support import (
    table,
)

from obbstack.ensemble.corrections import corrected, fit_correction, rectangles_of


def growth(found, wanted, scene, label, probe):
    """By how much the correction that these boxes teach lengthens another."""
    labels, boxes = (table(x, s, label, scene) for x, s in ((wanted, None), (found, 0.9)))
    model = fit_correction(boxes, rectangles_of(boxes.corners), labels)
    other = table([probe], 0.9, "ship").recode(classes=boxes.classes)
    return corrected(model, other, rectangles_of(other.corners))[0, 2] / probe[2]


def test_one_crowded_scene_with_loose_labels_does_not_outvote_twenty():
    found = np.array(
        [[40 + 90 * (k % 10), 40 + 90 * (k // 10), 40, 20, 0] for k in range(100)], float
    )
    wanted, scene = found.copy(), [f"s{max(k - 79, 0)}" for k in range(100)]
    wanted[:80, 2] *= 1.2
    assert growth(found, wanted, scene, "ship", [50, 50, 40, 20, 0]) < 1.04
    assert growth(found, wanted, [f"s{k}" for k in range(100)], "ship", [50, 50, 40, 20, 0]) > 1.14


def test_a_class_of_a_few_like_objects_teaches_no_wild_slope():
    length = np.r_[np.linspace(20, 80, 100), np.linspace(40, 40.5, 10)]
    found = np.column_stack([np.full((110, 2), 99), length, length / 2, np.zeros(110)])
    wanted, label = found.copy(), ["plane"] * 100 + ["ship"] * 10
    wanted[:, 2] *= np.r_[np.resize([0.95, 1.05], 100), np.linspace(0.95, 1.05, 10)]
    scene = [f"s{k}" for k in range(110)]
    assert growth(found, wanted, scene, label, [99, 99, 70, 35, 0]) == pytest.approx(1, abs=0.02)
