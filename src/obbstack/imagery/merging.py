"""From detections in tiles to detections in scenes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from obbstack.arrays import Floats, Ints, Mask
from obbstack.geometry.components import components
from obbstack.geometry.neighbours import overlapping_pairs, suppress
from obbstack.imagery.store import PLACE, TileStore
from obbstack.settings import Merging
from obbstack.table import Boxes

EDGE = 3.0  # a box this many tile pixels from an edge may have been cut by it
SAME_OBJECT = 0.5  # IoU of two boxes inside the ground that both their tiles show


def _same_objects(boxes: Boxes, windows: Floats, cut: Mask) -> tuple[Ints, Ints]:
    """Pair cut boxes with boxes from other tiles that show the same object about as surely."""
    pieces = np.flatnonzero(cut)
    i, j, _ = overlapping_pairs(
        boxes.corners[pieces], boxes.group[pieces], boxes.corners, boxes.group
    )
    i = pieces[i]
    plausible = (windows[i] != windows[j]).any(1) & (2 * boxes.score[j] >= boxes.score[i])
    i, j = i[plausible], j[plausible]
    both = shapely.intersection(shapely.box(*windows[i].T), shapely.box(*windows[j].T))
    first, second = (
        shapely.intersection(shapely.convex_hull(shapely.polygons(boxes.corners[k])), both)
        for k in (i, j)
    )
    shared = shapely.area(shapely.intersection(first, second))
    same = shared > SAME_OBJECT * (shapely.area(first) + shapely.area(second) - shared)
    return i[same], j[same]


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
    root = components(len(boxes), i, j)
    joined = np.unique(np.r_[i, j])
    joined = joined[np.argsort(root[joined], kind="stable")]
    for rows in np.split(joined, np.flatnonzero(np.diff(root[joined])) + 1) if len(joined) else ():
        # What a piece guesses about ground outside its tile is worth less than what others see there.
        pieces = shapely.convex_hull(shapely.polygons(corners[rows]))
        seen = shapely.geometrycollections(
            shapely.intersection(pieces, shapely.box(*windows[rows].T))
        )
        corners[rows[0]] = shapely.get_coordinates(shapely.oriented_envelope(seen))[:4]
        score[rows[0]], alive[rows[1:]] = score[rows].max(), False
    return replace(boxes, corners=corners, columns={"score": score}).take(alive)


def merge_tiles(found: Boxes, place: Mapping[str, NDArray[Any]], settings: Merging) -> Boxes:
    """Merge boxes in tile pixels. ``place`` holds each box's tile, by the names in ``store.PLACE``."""
    scale, origin = place["scale"][:, None], np.stack([place["x"], place["y"]], axis=1)
    boxes = replace(
        found,
        corners=found.corners / scale[..., None] + origin[:, None],
        columns={"score": found.score},
    )
    if settings.mend_seams:
        end = origin + np.stack([place["width"], place["height"]], axis=1)
        scene_end = np.stack([place["scene_width"], place["scene_height"]], axis=1)
        low = (origin > 0) & (boxes.corners.min(1) < origin + EDGE / scale)
        high = (end < scene_end) & (boxes.corners.max(1) > end - EDGE / scale)
        boxes = _mend_seams(boxes, np.hstack([origin, end]).astype(np.float64), (low | high).any(1))
    return boxes.take(suppress(boxes.corners, boxes.score, boxes.group, settings.merge_iou))


def merge_stored(found: Boxes, store: TileStore, settings: Merging) -> Boxes:
    """Merge boxes whose ``tile`` column numbers the store's tiles."""
    return merge_tiles(
        found, {key: store.index[key][found.columns["tile"]] for key in PLACE}, settings
    )
