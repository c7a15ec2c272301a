import numpy as np
import pytest
import shapely
from support import corners, random_boxes, same_shape, shapely_iou

import obbstack
from obbstack.formats.rows import quadrilateral
from obbstack.geometry.averaging import average_rectangles
from obbstack.geometry.components import components
from obbstack.geometry.moments import equivalent_rectangles
from obbstack.geometry.neighbours import _by_falling, leaders, overlapping_pairs
from obbstack.geometry.overlap import areas, hulls, iou_inside, paired_iou
from obbstack.geometry.rectangles import TIE, to_corners, to_rectangles, untangle

KNOWN_IOUS = [
    ([311.25, 207.5, 173.3, 121.9, 54.7], [311.25, 207.5, 174.3, 121.9, 54.7], 0.99426277),
    ([311.25, 207.5, 173.3, 121.9, 54.7], [311.25, 207.5, 121.9, 173.3, -35.3], 1),
    (
        [2210.5, 1733.25, 1900, 180, 63],
        [2210.5001, 1733.2501, 1900.0004, 180.0001, 63.00001],
        0.99999872,
    ),
    ([800, 600, 50, 12, 40], [791, 611, 46, 11, 41.2], 0),
    ([800, 600, 200, 10, 40], [800, 600, 200, 10, 40.5], 0.91624812),
    ([120, 300, 1500, 1e-06, 80], [140, 320, 280, 260, 5], 0),
    ([30.2, 18.7, 3, 1.2, 0], [30.2, 18.7, 1.2, 3, 84], 0.86758525),
    ([10, 10, 20, 20, 0], [7, 8, 14, 16, 0], 0.56),
    ([10, 10, 20, 20, 0], [30, 10, 20, 20, 0], 0),
    ([500123.4, 5400456.7, 4.5, 1.8, 30], [500123.9, 5400456.9, 4.5, 1.8, 32], 0.72402692),
    ([100, 100, 40, 40, 0], [100, 100, 40, 40, 45], 2**-0.5),
    ([100, 100, 60, 20, 0], [121, 100, 60, 20, 0], 0.48148148),
    ([122, 3247, 21, 47, 25], [122, 3247, 21, 47, 25], 1),
    ([0, 0, 4e-4, 2e-4, 0], [0, 0, 4e-4, 2e-4, 0], 1),
    ([5, 5, 10, 0, 30], [5, 5, 10, 10, 0], 0),
    ([5, 5, 10, 0, 30], [5, 5, 10, 0, 30], 0),
    ([5, 5, 10, 10, 0], [5, 5, 0, 0, 0], 0),
]


def quadrilaterals(rng, count):
    """Simple outlines in either winding, many of them concave."""
    points = rng.uniform(0, 30, (count, 4, 2))
    untangle(points)
    return points


def along(boxes, length, width=0.0):
    step = (length * boxes[:, 2] + 1j * width * boxes[:, 3]) * np.exp(1j * np.radians(boxes[:, 4]))
    return boxes + np.column_stack([step.real, step.imag, np.zeros((len(boxes), 3))])


HARD_CASES = {  # how the second box is made, and the IoU that geometry gives
    "identical": (lambda b: b, 1),
    "a hair apart": (lambda b: b + [0, 0, 0, 0, 1e-8], 1),
    "sides swapped": (lambda b: b[:, [0, 1, 3, 2, 4]] + [0, 0, 0, 0, 90], 1),
    "end to end": (lambda b: along(b, 1), 0),
    "slid half a length": (lambda b: along(b, 0.5), 1 / 3),
    "nested in a corner": (lambda b: along(b, 0.25, 0.25) * [1, 1, 0.5, 0.5, 1], 1 / 4),
}
FRAMES = {
    "pixels": (1, 0),
    "utm": (0.5, [5e5, 5.4e6]),
    "degrees": (2e-6, [9, 48]),
    "unit": (1e-3, 0),
}


@pytest.mark.parametrize(("a", "b", "expected"), KNOWN_IOUS)
def test_known_ious(a, b, expected):
    assert obbstack.iou(corners(a), corners(b))[0, 0] == pytest.approx(expected, abs=1e-6)
    assert paired_iou(corners(b), corners(a))[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize("case", HARD_CASES)
def test_coincident_edges_are_exact_at_any_scale(case, frame):
    (change, expected), (scale, origin) = HARD_CASES[case], FRAMES[frame]
    boxes = random_boxes(np.random.default_rng(0), 2000)
    first, second = (corners(*b) * scale + origin for b in (boxes, change(boxes)))
    np.testing.assert_allclose(paired_iou(first, second), expected, atol=1e-6)


@pytest.mark.parametrize("frame", FRAMES)
def test_iou_of_free_quadrilaterals_equals_shapely(frame):
    rng, (scale, origin) = np.random.default_rng(1), FRAMES[frame]
    first, second = (quadrilaterals(rng, 3000) * scale + origin for _ in range(2))
    assert (
        shapely.area(shapely.convex_hull(shapely.polygons(second))) > 1.01 * areas(second)
    ).sum() > 300
    np.testing.assert_allclose(paired_iou(first, second), shapely_iou(first, second), atol=1e-8)


@pytest.mark.parametrize("count", [3, 4, 5, 12, 200])
def test_fitted_rectangle_is_the_smallest_that_encloses(count):
    rng = np.random.default_rng(2)
    points = rng.normal(0, 1, (1000, count, 2)) @ rng.normal(0, 10, (1000, 2, 2)) + 4e6
    rectangles = to_rectangles(np.array([quadrilateral(outline) for outline in points]))
    smallest = shapely.area(shapely.oriented_envelope(shapely.multipoints(points - 4e6)))
    excess = rectangles[:, 2] * rectangles[:, 3] / smallest - 1
    assert excess.min() > -1e-5
    assert excess.max() < TIE
    shapes = shapely.multipoints(points)
    assert shapely.covers(
        shapely.buffer(shapely.polygons(to_corners(rectangles)), 1e-6), shapes
    ).all()
    assert (rectangles[:, 2] >= rectangles[:, 3]).all()
    assert ((rectangles[:, 4] >= 0) & (rectangles[:, 4] < np.pi)).all()


def drawn_outlines(rng, points, count=1500):
    """Roughly round outlines on whole pixels. Many have two smallest rectangles."""
    turn = (np.arange(points) + rng.uniform(-0.3, 0.3, (count, points))) * 2 * np.pi / points
    ring = np.stack([np.cos(turn), np.sin(turn)], -1) * rng.uniform(6, 30, (count, 1, 2))
    return (ring + rng.uniform(50, 5000, (count, 1, 2))).round()


SAVED_AGAIN = {
    "from another corner": lambda points: np.roll(points, 1, 1),
    "wound the other way": lambda points: points[:, ::-1].copy(),
    "through degrees": lambda points: (
        points + np.random.default_rng(0).normal(0, 1e-7, points.shape)
    ),
}


@pytest.mark.parametrize("saved", SAVED_AGAIN)
@pytest.mark.parametrize("points", [3, 4, 5, 8])
def test_the_way_an_outline_is_saved_does_not_change_its_rectangle(points, saved):
    outlines = drawn_outlines(np.random.default_rng(points), points)
    first, again = (
        to_corners(to_rectangles(np.array([quadrilateral(outline) for outline in each])))
        for each in (outlines, SAVED_AGAIN[saved](outlines))
    )
    assert np.linalg.norm(first[:, :, None] - again[:, None], axis=-1).min(2).max() < 1e-3


def test_of_two_smallest_rectangles_the_one_on_the_longer_edge_is_taken():
    triangle = [[0, 0], [10, 0], [4, 6]]  # a rectangle on any side has an area of 60
    assert same_shape(quadrilateral(triangle), [5, 3, 10, 6, 0])
    as_four = np.array([[*triangle, triangle[-1]]], float)
    np.testing.assert_allclose(to_rectangles(as_four), [[5, 3, 10, 6, 0]], atol=1e-9)


@pytest.mark.parametrize("outline", [[[3, 4]], [[0, 0], [5, 5]], [[0, 0], [1, 2], [2, 4]] * 2])
def test_an_outline_of_no_area_stays_so(outline):
    assert areas(quadrilateral(outline)[None]) == 0


def test_equivalent_rectangle_keeps_area_and_centroid_and_leaves_rectangles_alone():
    rng = np.random.default_rng(3)
    exact = corners(*random_boxes(rng, 200))
    loose = exact + rng.uniform(-2, 2, exact.shape)
    np.testing.assert_allclose(equivalent_rectangles(exact), to_rectangles(exact), atol=1e-7)
    found = equivalent_rectangles(loose)
    np.testing.assert_allclose(found[:, 2] * found[:, 3], areas(loose))
    np.testing.assert_allclose(
        found[:, :2], shapely.get_coordinates(shapely.centroid(shapely.polygons(loose)))
    )


def mixed_scene(seed, count=250):
    """Crowds, a far outlier, a giant and tied scores."""
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, count, 150)
    boxes[:, 2:4] *= rng.choice([0.2, 1, 1, 4], (count, 1))
    boxes[0, :2], boxes[1, 2:4] = -1e6, 1e6
    points = corners(*boxes)
    return (
        points,
        rng.integers(1, 20, count) / 20,
        rng.integers(2, size=count),
        shapely_iou(points[:, None], points[None]),
    )


@pytest.mark.parametrize("seed", range(3))
def test_grid_finds_exactly_the_overlapping_pairs(seed):
    points, _, group, matrix = mixed_scene(seed)
    for threshold in (0.0, 0.3):
        i, j, iou = overlapping_pairs(points, group, points, group, threshold)
        assert sorted(zip(i, j, strict=True)) == list(
            zip(*np.nonzero((matrix > threshold) & (group == group[:, None])), strict=True)
        )
        np.testing.assert_allclose(iou, matrix[i, j], atol=1e-9)


@pytest.mark.parametrize("members", [None, 4])
@pytest.mark.parametrize("seed", range(3))
def test_clusters_equal_the_obvious_greedy_pass(seed, members):
    points, score, group, matrix = mixed_scene(seed)
    member = np.arange(len(score)) % members if members else None
    expected, order = np.full(len(score), -1), np.argsort(-score, kind="stable")
    for i in order:
        if expected[i] < 0:
            expected[i], taken = i, {member[i] if members else None}
            for j in order[
                (expected[order] < 0) & (group[order] == group[i]) & (matrix[i, order] > 0.2)
            ]:
                if not members or member[j] not in taken:
                    expected[j] = i
                    taken.add(member[j] if members else None)
    np.testing.assert_array_equal(leaders(points, score, group, 0.2, member)[0], expected)


def test_many_boxes_are_visited_by_falling_score_then_by_row():
    score = np.random.default_rng(0).choice(
        [-7.5, -1e-9, -0.0, 0, 1e-300, 0.3, 0.3 + 1e-16, 12], 999
    )
    np.testing.assert_array_equal(
        _by_falling(score, np.arange(999)), np.argsort(-score, kind="stable")
    )


def test_nms_judges_true_overlap_within_each_label():
    diagonal = corners([100, 100, 60, 10, 45], [91.5, 108.5, 60, 10, 45])
    assert obbstack.nms(diagonal, [0.8, 0.9]).tolist() == [1, 0]
    twins = corners([100, 100, 40, 14, 10], [100.5, 100, 40, 14, 10])
    assert obbstack.nms(twins, [0.8, 0.6], labels=["Van", "Car"]).tolist() == [0, 1]
    assert obbstack.nms(twins, [0.8, 0.6]).tolist() == [0]
    assert obbstack.nms([], []).tolist() == []


@pytest.mark.parametrize(
    ("a", "b", "mean"),
    [
        ([100, 100, 80, 20, 88], [100, 100, 80, 20, -88], [100, 100, 80, 20, 90]),
        ([100, 100, 80, 40, 2], [100, 100, 40, 80, 88], [100, 100, 80, 40, 0]),
        ([100, 100, 41, 40, 10], [100, 100, 41, 40, -80], [100, 100, 40.5, 40.5, 10]),
        ([100, 100, 60, 20, 0], [100, 100, 60, 20, -10], [100, 100, 60, 20, -5]),
        ([20, 5, 40, 10, 0], [20, 5, 40, 10, 180], [20, 5, 40, 10, 0]),
    ],
)
def test_averages_cross_the_angle_seam_and_pair_sides_by_direction(a, b, mean):
    found = average_rectangles(to_rectangles(corners(a, b)), np.ones(2), np.zeros(2, int), 1)
    assert same_shape(to_corners(found), mean)


def test_array_functions_name_the_bad_row():
    with pytest.raises(obbstack.InputError, match="second, row 1: a coordinate is NaN"):
        obbstack.iou([[0, 0, 1, 1, 0]], [[0, 0, 1, 1, 0], [0, 0, 1, 1, np.nan]])
    with pytest.raises(obbstack.InputError, match="expected the shape"):
        obbstack.nms([[0, 0, 1, 1]], [1])


@pytest.mark.parametrize("seed", range(5))
def test_components_equal_merging_sets_pair_by_pair(seed):
    pairs, groups = np.random.default_rng(seed).integers(60, size=(2, 45)), [{k} for k in range(60)]
    for a, b in pairs.T:
        both = groups[a] | groups[b]
        groups = [both if k in both else group for k, group in enumerate(groups)]
    assert components(60, *pairs).tolist() == [min(group) for group in groups]


def test_iou_inside_a_frame_equals_shapely():
    rng = np.random.default_rng(0)
    first, second, frames = (quadrilaterals(rng, 500) + 5e6 for _ in range(3))
    frames[:20], second[20:40] = frames[:20, :1], second[20:40, :1]  # mere points
    a, b, frame = (
        shapely.convex_hull(shapely.multipoints(x - 5e6)) for x in (first, second, frames)
    )
    a, b = shapely.intersection(a, frame), shapely.intersection(b, frame)
    shared = shapely.area(shapely.intersection(a[40:], b[40:]))
    expected = shared / (shapely.area(a[40:]) + shapely.area(b[40:]) - shared).clip(min=1e-9)
    found = iou_inside(hulls(first), hulls(second), hulls(frames))
    np.testing.assert_allclose(found, np.r_[np.zeros(40), expected], atol=1e-9)
