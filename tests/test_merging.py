import numpy as np
from support import (
    same_shape,
    table,
)

from obbstack.imagery.merging import merge_tiles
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
