"""Dividing labelled scenes for cross-validation, and thinning very large sets."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from obbstack.arrays import CORES, Floats, Ints
from obbstack.ensemble.pool import Pool
from obbstack.table import Boxes, concatenate

FOLDS = 5
FEWEST_SCENES = 10  # with fewer, blocks of a scene stand in for scenes
FEWEST_LABELS_IN_BLOCK = 8
BOXES_A_LABEL = 50  # a member's fainter ones come at a precision under 2%, and add next to no AP
BOXES_FOR_THREADS = (20_000, 800_000)


def _in_blocks(pool: Pool, labels: Boxes, blocks: Floats) -> tuple[Pool, Boxes]:
    """Cut each scene into about so many blocks, which then count as scenes."""
    blocks = np.minimum(
        blocks, np.bincount(labels.scene, minlength=len(blocks)) // FEWEST_LABELS_IN_BLOCK
    )
    if blocks.max(initial=0) < 2:
        return pool, labels
    columns = np.ceil(np.sqrt(np.maximum(blocks, 1))).astype(np.int64)
    rows = np.ceil(np.maximum(blocks, 1) / columns).astype(np.int64)
    first = np.r_[0, np.cumsum(rows * columns)]
    source = np.repeat(np.arange(len(blocks)), rows * columns)
    names = tuple(f"{labels.scenes[scene]}@{k}" for k, scene in enumerate(source))

    def centres(boxes: Boxes, scene: int) -> tuple[Ints, Floats]:
        held = np.flatnonzero(boxes.scene == scene)
        return held, (boxes.corners[held, 0] + boxes.corners[held, 2]).T / 2

    def cut(boxes: Boxes) -> Boxes:
        block = first[boxes.scene]
        for scene in np.flatnonzero(rows * columns > 1).tolist():
            (held, points), (_, marks) = centres(boxes, scene), centres(labels, scene)
            for axis, parts, stride in ((0, columns[scene], 1), (1, rows[scene], columns[scene])):
                edges = np.quantile(marks[axis], np.arange(1, parts) / parts)
                block[held] += stride * np.searchsorted(edges, points[axis])
        return replace(boxes, scenes=names, scene=block)

    return replace(pool, boxes=cut(pool.boxes), looked=pool.looked[:, source]), cut(labels)


def with_enough_scenes(pool: Pool, labels: Boxes) -> tuple[Pool, Boxes]:
    counts = np.bincount(labels.scene, minlength=len(labels.scenes))
    if np.count_nonzero(counts) >= FEWEST_SCENES:
        return pool, labels
    return _in_blocks(pool, labels, np.ceil(2 * FEWEST_SCENES * counts / max(len(labels), 1)))


def _without_floods(pool: Pool, labels: Boxes) -> Pool:
    """Keep each member's surest boxes of a class, so that its faint ones cost no labelled scene."""
    boxes, classes = pool.boxes, len(labels.classes)
    allowed = BOXES_A_LABEL * np.maximum(np.bincount(labels.label, minlength=classes), 1)
    group, kept = pool.member * classes + boxes.label, np.ones(len(boxes), bool)
    counts = np.bincount(group, minlength=len(pool.members) * classes)
    for flooded in np.flatnonzero(counts > np.tile(allowed, len(pool.members))):
        rows = np.flatnonzero(group == flooded)
        falling = rows[np.argsort(-boxes.score[rows], kind="stable")]
        kept[falling[allowed[flooded % classes] :]] = False
    return pool if kept.all() else pool.take(kept)


def thinned(pool: Pool, labels: Boxes, most: int) -> tuple[Pool, Boxes]:
    """Keep a seeded sample of scenes with about ``most`` boxes: a few hundred weights need no more."""
    if len(pool.boxes) > most:
        pool = _without_floods(pool, labels)
    if len(pool.boxes) <= most:
        return pool, labels
    counts = np.bincount(pool.boxes.scene, minlength=len(labels.scenes))
    pool, labels = _in_blocks(
        pool, labels, np.where(counts > most / 4, np.ceil(20 * counts / most), 1)
    )
    order = np.random.default_rng(0).permutation(len(labels.scenes))
    counts = np.bincount(pool.boxes.scene, minlength=len(order))[order]
    kept = np.zeros(len(order), bool)
    kept[order] = counts.cumsum() - counts < most
    return pool.take(kept[pool.boxes.scene]), labels.take(kept[labels.scene])


def assign_folds(labels: Boxes, seed: int = 0) -> Ints:
    """Deal scenes into folds at random, the most crowded first so that the folds weigh alike."""
    rng, count = np.random.default_rng(seed), len(labels.scenes)
    order = np.lexsort((rng.random(count), -np.bincount(labels.scene, minlength=count)))
    fold = np.empty(count, np.int64)
    rounds = rng.permuted(np.tile(np.arange(FOLDS), (count // FOLDS + 1, 1)), axis=1)
    fold[order] = rounds.ravel()[:count]
    return fold


def _threads(boxes: int) -> int:
    """Few boxes would only queue for the interpreter's lock, and very many fill the memory."""
    least, most = BOXES_FOR_THREADS
    return 1 if boxes < least else max(1, min(CORES, most // boxes))


def out_of_fold(
    pool: Pool, labels: Boxes, fold: Ints, learn: Callable[[Pool, Boxes], Callable[[Pool], Boxes]]
) -> Boxes:
    """Fuse each fold's scenes with what ``learn`` makes of the other folds."""

    def fused(k: int) -> Boxes:
        held = fold[pool.boxes.scene] == k
        return learn(pool.take(~held), labels.take(fold[labels.scene] != k))(pool.take(held))

    with ThreadPoolExecutor(_threads(len(pool.boxes))) as threads:
        parts = list(threads.map(fused, np.unique(fold)))
    return concatenate(parts).recode(labels.scenes, labels.classes)
