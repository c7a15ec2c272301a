"""From detections in tiles to detections in scenes."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from obbstack.arrays import CORES, Floats, Ints, Mask
from obbstack.geometry.components import components
from obbstack.geometry.grid import bounds_of
from obbstack.geometry.neighbours import overlapping_pairs, suppress
from obbstack.geometry.overlap import hulls, iou_inside
from obbstack.geometry.rectangles import outlines
from obbstack.imagery.store import PLACE, TileStore
from obbstack.settings import Merging
from obbstack.table import Boxes, concatenate

EDGE = 3.0  # a box this many tile pixels from an edge may have been cut by it
SAME_OBJECT = 0.5  # IoU of two boxes inside the ground that both their tiles show
BOXES_AT_ONCE = 30_000  # so that the working arrays stay in a core's cache


def _searched(corners: Floats, windows: Floats) -> Floats:
    """Return where each box's partners may lie. Only ground in its tile counts, so one that is
    larger than the tile, as a barely trained member's can be, need not meet the whole scene's.
    """
    bounds, size = bounds_of(corners, np.arange(len(corners))), windows[:, 2:] - windows[:, :2]
    giant, searched = (bounds[:, 2:4] - bounds[:, :2] > size).any(1), corners.copy()
    searched[giant] = outlines(*windows[giant, :2].T, *size[giant].T)
    return searched


def _same_objects(boxes: Boxes, windows: Floats, cut: Mask) -> tuple[Ints, Ints]:
    """Pair cut boxes with boxes from other tiles that show the same object about as surely."""
    pieces, group, searched = np.flatnonzero(cut), boxes.group, _searched(boxes.corners, windows)
    i, j, _ = overlapping_pairs(searched[pieces], group[pieces], searched, group)
    i = pieces[i]
    plausible = (windows[i] != windows[j]).any(1) & (2 * boxes.score[j] >= boxes.score[i])
    i, j = i[plausible], j[plausible]
    low = np.maximum(windows[i, :2], windows[j, :2])
    size = (np.minimum(windows[i, 2:], windows[j, 2:]) - low).clip(min=0)
    both = outlines(*low.T, *size.T)
    same = iou_inside(hulls(boxes.corners[i]), hulls(boxes.corners[j]), both) > SAME_OBJECT
    return i[same], j[same]


def _spanning(corners: Floats, windows: Floats, number: Ints) -> Floats:
    """Return a rectangle about the pieces of each number, which must rise from 0."""
    # What a piece guesses about ground outside its tile is worth less than what others see there.
    seen = shapely.intersection(shapely.polygons(hulls(corners)), shapely.box(*windows.T))
    spans = shapely.oriented_envelope(shapely.geometrycollections(seen, indices=number))
    rings: Floats = shapely.get_coordinates(spans)
    return rings.reshape(-1, 5, 2)[:, :4]


def _mend_seams(boxes: Boxes, windows: Floats, cut: Mask) -> Boxes:
    """Let a whole box replace its cut pieces, and join the pieces of an object that no tile holds."""
    i, j = _same_objects(boxes, windows, cut)
    score = boxes.score.copy()
    corners = boxes.corners.copy()
    alive = np.ones(len(boxes), bool)
    whole = ~cut[j]
    np.maximum.at(score, j[whole], boxes.score[i[whole]])
    alive[i[whole]] = False
    joinable = alive[i] & alive[j] & cut[j] & (2 * boxes.score[i] >= boxes.score[j])
    i, j = i[joinable], j[joinable]
    if len(i):
        root, pieces = components(len(boxes), i, j), np.union1d(i, j)
        pieces = pieces[np.argsort(root[pieces], kind="stable")]
        roots, number = np.unique(root[pieces], return_inverse=True)
        corners[roots] = _spanning(corners[pieces], windows[pieces], number)
        np.maximum.at(score, root[pieces], boxes.score[pieces])
        alive[pieces] = root[pieces] == pieces
    return replace(boxes, corners=corners, columns={"score": score}).take(alive)


def merge_tiles(found: Boxes, place: Mapping[str, NDArray[Any]], settings: Merging) -> Boxes:
    """Merge boxes in tile pixels. ``place`` holds each box's tile, by the names in ``store.PLACE``."""
    x, y, scale = place["x"], place["y"], place["scale"]
    corners = found.corners / scale[:, None, None]
    corners[..., 0] += x[:, None]
    corners[..., 1] += y[:, None]
    boxes = replace(found, corners=corners, columns={"score": found.score})
    if settings.mend_seams:
        right, bottom, edge = x + place["width"], y + place["height"], EDGE / scale
        bounds = bounds_of(corners, np.arange(len(boxes))).T
        cut = (x > 0) & (bounds[0] < x + edge)
        cut |= (y > 0) & (bounds[1] < y + edge)
        cut |= (right < place["scene_width"]) & (bounds[2] > right - edge)
        cut |= (bottom < place["scene_height"]) & (bounds[3] > bottom - edge)
        if cut.any():
            boxes = _mend_seams(boxes, np.stack([x, y, right, bottom], 1, dtype=float), cut)
    return boxes.take(suppress(boxes.corners, boxes.score, boxes.group, settings.merge_iou))


def merge_stored(found: Boxes, store: TileStore, settings: Merging) -> Boxes:
    """Merge boxes whose ``tile`` column numbers the store's tiles: some scenes on each core."""

    def merge(rows: Ints) -> Boxes:
        some = found.take(rows)
        place = {key: store.index[key][some.columns["tile"]] for key in PLACE}
        return merge_tiles(some, place, settings)

    order = np.argsort(found.scene, kind="stable")
    scene = found.scene[order]
    starts = np.unique(np.searchsorted(scene, scene[BOXES_AT_ONCE::BOXES_AT_ONCE]))
    with ThreadPoolExecutor(CORES) as pool:
        return concatenate(list(pool.map(merge, np.split(order, starts))))
