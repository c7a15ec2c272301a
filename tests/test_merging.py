from types import SimpleNamespace

import numpy as np
import pytest
import shapely
from support import corners, random_boxes, rows_of, same_shape, table

from obbstack.imagery import merging
from obbstack.imagery.merging import merge_stored, merge_tiles
from obbstack.settings import Merging


def merged(boxes, scores, xs, width=1848, **settings):
    place = {
        "x": xs,
        "y": 0,
        "width": 1024,
        "height": 1024,
        "scale": 1.0,
        "scene_width": width,
        "scene_height": 1024,
    }
    return merge_tiles(
        table(boxes, scores),
        {key: np.broadcast_to(value, len(xs)) for key, value in place.items()},
        Merging(**settings),
    )


def test_a_whole_object_beats_its_surer_piece():
    found = merged([[992, 500, 64, 30, 0], [236, 500, 200, 30, 0]], [0.95, 0.9], [0, 824])
    assert same_shape(found.corners, [1060, 500, 200, 30, 0])
    assert found.score.tolist() == [0.95]
    assert same_shape(
        merged(
            [[992, 500, 64, 30, 0], [236, 500, 200, 30, 0]], [0.95, 0.9], [0, 824], mend_seams=False
        ).corners,
        [992, 500, 64, 30, 0],
    )


def test_pieces_of_an_object_longer_than_the_overlap_are_joined():
    assert same_shape(
        merged([[762, 500, 524, 40, 0], [288, 500, 576, 40, 0]], 0.9, [0, 824]).corners,
        [950, 500, 900, 40, 0],
    )
    pieces = [[762, 500, 524, 40, 0], [512, 500, 1024, 40, 0], [226, 500, 452, 40, 0]]
    assert same_shape(merged(pieces, 0.9, [0, 824, 1648], 2672).corners, [1300, 500, 1600, 40, 0])


def test_neighbours_at_a_seam_stay_apart():
    assert len(merged([[992, 500, 64, 30, 0], [236, 532, 200, 30, 0]], 0.9, [0, 824])) == 2


def seamed(seed, scenes=3):
    """Objects of all lengths on a 3 x 3 grid of tiles, each tile showing its own part of them."""
    rng = np.random.default_rng(seed)
    origins = [(x, y) for _ in range(scenes) for x in (0, 80, 160) for y in (0, 80, 160)]
    index = dict(zip("xy", np.array(origins).T, strict=True))
    sizes = {"width": 100, "height": 100, "scale": 1.0, "scene_width": 260, "scene_height": 260}
    index |= {key: np.full(len(origins), value) for key, value in sizes.items()}
    objects = shapely.polygons(corners(*random_boxes(rng, 30 * scenes, 260))).reshape(scenes, -1)
    tiles, outlines = [], []
    for tile, (x, y) in enumerate(origins):
        pieces = shapely.intersection(objects[tile // 9], shapely.box(x, y, x + 100, y + 100))
        for piece in pieces[shapely.area(pieces) > 20]:
            outline = shapely.get_coordinates(piece.oriented_envelope)[:4]
            outlines.append(outline - (x, y) + rng.normal(0, 0.2, 2))
            tiles.append(tile)
    tiles = np.array(tiles)
    found = table(outlines, rng.uniform(0.3, 1, len(tiles)), scene=(tiles // 9).astype(str))
    return found.with_columns(tile=tiles), SimpleNamespace(index=index)


def mended_slowly(found, index):
    """Return ``scene, outline, score`` after the seams are mended, pair by pair."""
    origin = np.stack([index[axis][found.columns["tile"]] for axis in "xy"], 1)
    shapes = shapely.polygons(found.corners + origin[:, None])
    windows, scene, score = shapely.box(*origin.T, *origin.T + 100), found.scene, found.score
    low, high = found.corners.min(1), found.corners.max(1)
    cut = ((origin > 0) & (low < 3) | (origin < 160) & (high > 97)).any(1)

    def same(i, j):
        both = windows[i] & windows[j]
        a, b = shapes[i] & both, shapes[j] & both
        return windows[i] != windows[j] and (a & b).area > 0.5 * (a | b).area

    near = zip(*shapely.STRtree(shapes).query(shapes), strict=True)
    pairs = [
        (i, j)
        for i, j in near
        if cut[i] and scene[i] == scene[j] and 2 * score[j] >= score[i] and same(i, j)
    ]
    replaced = {i for i, j in pairs if not cut[j]}
    groups = {k: {k} for k in range(len(found)) if k not in replaced}
    for i, j in pairs:
        if i in groups and j in groups and 2 * score[i] >= score[j]:
            groups |= dict.fromkeys(joined := groups[i] | groups[j], joined)
    for k, group in groups.items():
        if k == min(group):
            seen = shapely.union_all([shapes[m] & windows[m] for m in group])
            backers = [*group, *(i for i, j in pairs if j == k and not cut[k])]
            yield (
                scene[k],
                seen.oriented_envelope if group - {k} else shapes[k],
                max(score[backers]),
            )


@pytest.mark.parametrize("growth", [1, 30])
@pytest.mark.parametrize("seed", range(3))
def test_mending_equals_its_definition(seed, growth):
    found, store = seamed(seed)
    some = found.corners[::10]
    some += (growth - 1) * (some - some.mean(1, keepdims=True))  # far beyond their tiles
    mended = merge_stored(found, store, Merging(merge_iou=1))
    scenes, shapes, scores = zip(*mended_slowly(found, store.index), strict=True)
    assert len(mended) < 0.8 * len(found)
    assert (mended.scene.tolist(), mended.score.tolist()) == (list(scenes), list(scores))
    expected = shapely.get_coordinates(shapes).reshape(-1, 5, 2)[:, :4]
    differences = np.abs(mended.corners[:, :, None] - expected[:, None]).sum(-1).min(-1)
    assert differences.max() < 1e-6


def test_a_box_larger_than_its_tile_meets_only_those_of_the_tiles_around(monkeypatch):
    search, met = merging.overlapping_pairs, []

    def counted(*arguments):
        met.append(search(*arguments))
        return met[-1]

    monkeypatch.setattr(merging, "overlapping_pairs", counted)
    merged([[500, 500, 1e6, 1e6, 0]] * 50, 0.9, 824 * np.arange(50), width=824 * 50 + 200)
    ((i, j, _),) = met
    assert np.abs(i - j).max() == 1


@pytest.mark.parametrize("at_once", [1, 100])
def test_scenes_merge_alike_in_parts_and_in_any_order(at_once, monkeypatch):
    found, store = seamed(0)
    expected = merge_stored(found, store, Merging())
    monkeypatch.setattr(merging, "BOXES_AT_ONCE", at_once)
    shuffled = found.take(np.random.default_rng(0).permutation(len(found)))
    in_parts = merge_stored(shuffled, store, Merging())
    assert rows_of(merge_stored(found, store, Merging())) == rows_of(expected)
    assert sorted(in_parts.score) == sorted(expected.score)
    assert merge_stored(found.take(np.arange(0)), store, Merging()).scenes == found.scenes
