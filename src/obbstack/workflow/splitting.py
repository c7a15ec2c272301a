"""Making the splits that a config does not give, so that no ground is on two sides."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from obbstack.arrays import Floats, Ints
from obbstack.errors import InputError
from obbstack.geometry.components import components
from obbstack.geometry.rectangles import to_rectangles
from obbstack.imagery.ground import LONGITUDE_LATITUDE, Ground, find_ground
from obbstack.imagery.scenes import Scene
from obbstack.progress import log
from obbstack.table import Boxes, concatenate

HELD_OUT = 0.15  # the share of val, and of test
FEWEST_GROUPS = 10  # with fewer separate scenes, blocks of them are split
BLOCKS = 40
TRIES = 200
MIN_INSIDE = 0.7
Splits = dict[str, dict[str, Scene]]


def overlapping_groups(grounds: Sequence[Ground | None], contents: Sequence[str]) -> Ints:
    """Number the scenes so that copies, and scenes that share ground, get the same number."""
    outlines = np.array(
        [ground.footprint(LONGITUDE_LATITUDE) if ground else None for ground in grounds], object
    )
    i, j = shapely.STRtree(outlines).query(outlines, predicate="intersects")
    shared = shapely.area(shapely.intersection(outlines[i], outlines[j]))
    real = shared > 1e-3 * np.minimum(
        shapely.area(outlines[i]), shapely.area(outlines[j])
    )  # not just an edge
    _, first, copy = np.unique(contents, return_index=True, return_inverse=True)
    everyone = np.arange(len(grounds))
    return components(len(grounds), np.r_[i[real], everyone], np.r_[j[real], first[copy]])


def deal(names: Sequence[str], counts: Floats, shares: Floats, seed: int) -> Ints:
    """Give each unit a part, so that every class is in every part in about the right share.

    ``counts`` holds each unit's objects by class. The order comes from the names, so that a new
    unit moves few others.
    """
    hashes = np.array([zlib.crc32(name.encode()) for name in names], np.uint64)
    sizes = np.maximum(1, np.round(shares[1:] * len(names))).astype(int)
    parts = np.repeat(np.arange(len(shares)), [max(len(names) - sizes.sum(), 0), *sizes])[
        : len(names)
    ]
    counts, best = counts[:, counts.any(0)], (np.inf, parts)
    for attempt in range(TRIES):
        factor = np.random.default_rng([seed, attempt]).integers(
            1 << 63, dtype=np.uint64
        ) * np.uint64(2) + np.uint64(1)
        part = np.empty(len(names), np.int64)
        part[np.argsort(hashes * factor, kind="stable")] = parts
        held = np.array([counts[part == k].sum(0) for k in range(len(shares))])
        skew = np.abs(np.log((held + 0.5) / (shares[:, None] * counts.sum(0) + 0.5))).max()
        fault = 100 * (held[0] == 0).sum() + 10 * (held == 0).sum() + skew
        best = min(best, (fault, part), key=lambda entry: entry[0])
        if fault < math.log(1.5):
            break
    return best[1]


def _class_counts(unit: Ints, labels: Boxes, units: int) -> Floats:
    classes = len(labels.classes)
    return (
        np.bincount(unit * classes + labels.label, minlength=units * classes)
        .reshape(units, classes)
        .astype(float)
    )


def _carried(shape: Any, source: Ground | None, target: Ground | None) -> Any:
    """Move a shape from one scene's pixels to those of another that shares its ground."""
    if source is None or target is None or source is target:
        return shape
    return shapely.transform(shape, lambda xy: target.to_pixels(source.to_map(xy), source.crs))


def _area_of(scene: Scene, size: tuple[int, int]) -> Any:
    whole = shapely.box(0, 0, *size)
    return whole if scene.area is None else shapely.from_wkt(scene.area).intersection(whole)


def _by_blocks(
    scenes: Mapping[str, Scene], sizes: Mapping[str, tuple[int, int]], grounds: Sequence[Ground | None],
    group: Ints, labels: Boxes, parts: Sequence[str], shares: Floats, seed: int,
) -> Splits:  # fmt: skip
    names, frame = (
        list(scenes),
        [grounds[root] for root in group],
    )  # a group works in its first scene's pixels
    areas = [
        _carried(_area_of(scenes[name], sizes[name]), grounds[k], frame[k])
        for k, name in enumerate(names)
    ]
    cover = {
        root: shapely.union_all([areas[k] for k in np.flatnonzero(group == root)])
        for root in np.unique(group)
    }
    gap = math.ceil(np.quantile(to_rectangles(labels.corners)[:, 2], 0.9) / 16) * 16
    side = max(math.sqrt(sum(shape.area for shape in cover.values()) / BLOCKS), 3 * gap)
    blocks, owner = [], []
    for root, shape in cover.items():
        left, top, right, bottom = shape.bounds
        xs, ys = (
            np.linspace(a, b, max(1, round((b - a) / side)) + 1).round()
            for a, b in ((left, right), (top, bottom))
        )
        cells = shapely.box(xs[:-1], ys[:-1, None], xs[1:], ys[1:, None]).ravel()
        blocks += (used := list(cells[shapely.area(shapely.intersection(cells, shape)) > 0]))
        owner += [root] * len(used)
    if len(blocks) < len(parts):
        raise InputError(
            f"the imagery is too small to split into {', '.join(parts)}; add scenes or give splits"
        )
    cells, owners, unit = np.array(blocks), np.array(owner), np.zeros(len(labels), np.int64)
    for k in np.unique(labels.scene):
        own, rows = np.flatnonzero(owners == group[k]), labels.scene == k
        points = _carried(shapely.points(labels.corners[rows].mean(1)), grounds[k], frame[k])
        unit[rows] = own[shapely.STRtree(cells[own]).nearest(points)]
    titles = [f"{names[root]} {cell.bounds}" for root, cell in zip(owners, cells, strict=True)]
    part = deal(titles, _class_counts(unit, labels, len(cells)), shares, seed)
    splits: Splits = {split: {} for split in parts}
    for k, name in enumerate(names):
        for number, split in enumerate(parts):
            others = shapely.union_all(cells[(owners == group[k]) & (part != number)])
            area = _carried(
                areas[k].difference(others.buffer(gap / 2, join_style="mitre")),
                frame[k],
                grounds[k],
            )
            if area.area > 1:
                splits[split][f"{name}@{split}"] = replace(
                    scenes[name], area=shapely.to_wkt(area, 2), part_of=name
                )
    log.info(
        "split %d scenes into %d blocks of about %d pixels, %d apart",
        len(names),
        len(cells),
        side,
        gap,
    )
    return splits


def make_splits(
    scenes: Mapping[str, Scene], sizes: Mapping[str, tuple[int, int]], contents: Sequence[str],
    labels: Boxes, missing: Sequence[str], seed: int,
) -> Splits:  # fmt: skip
    """Divide scenes into train and the ``missing`` splits."""
    parts = ["train", *missing]
    shares = np.array([1 - HELD_OUT * len(missing), *[HELD_OUT] * len(missing)])
    grounds, labels = [find_ground(scene.path) for scene in scenes.values()], labels.recode(scenes)
    if not len(labels):
        raise InputError("the training scenes hold no labels")
    group = overlapping_groups(grounds, contents)
    roots, unit = np.unique(group, return_inverse=True)
    names, counts = list(scenes), _class_counts(unit[labels.scene], labels, len(roots))
    if np.count_nonzero(counts.sum(1)) < FEWEST_GROUPS:
        return _by_blocks(scenes, sizes, grounds, group, labels, parts, shares, seed)
    part = deal([names[root] for root in roots], counts, shares, seed)[unit]
    return {
        split: {names[k]: scenes[names[k]] for k in np.flatnonzero(part == n)}
        for n, split in enumerate(parts)
    }


def restricted(boxes: Boxes, scenes: Mapping[str, Scene], keep_cut: bool = False) -> Boxes:
    """Keep the boxes inside the scenes' areas, under the scenes' names.

    With ``keep_cut``, labels that an area's edge cuts stay as difficult: neither hits nor misses.
    """
    sources = {scene.part_of or name: name for name, scene in scenes.items()}
    seen = set(boxes.scenes)
    boxes = boxes.recode([source for source in sources if source in seen or not boxes.listed])
    boxes = replace(boxes, scenes=tuple(sources[source] for source in boxes.scenes))
    if not any(scenes[name].area for name in boxes.scenes):
        return boxes
    parts = []
    for name, held in boxes.by_scene():
        if (area := scenes[name].area) is not None and len(held):
            shapes = shapely.convex_hull(shapely.polygons(held.corners))
            inside = shapely.area(
                shapely.intersection(shapes, shapely.from_wkt(area))
            ) / np.maximum(shapely.area(shapes), 1e-12)
            if keep_cut:
                held = held.with_columns(difficult=held.difficult | (inside < MIN_INSIDE))
            held = held.take(inside > 0 if keep_cut else inside >= 0.5)
        parts.append(held)
    return concatenate(parts).recode(boxes.scenes, boxes.classes)
