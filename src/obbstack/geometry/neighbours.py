"""Overlapping pairs, greedy clusters and NMS. Boxes meet only inside their own *group*."""

import numpy as np

from obbstack.arrays import Floats, Ints, compiled
from obbstack.geometry.grid import bounds_of, build_grid, candidates
from obbstack.geometry.overlap import SCRATCH, intersection


def _runs(group: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the rows in order of group, where each group starts among them, and the groups."""
    order = np.argsort(group, kind="stable")
    ordered = group[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]][: len(group)])
    return order, np.r_[starts, len(group)], ordered[starts]


@compiled
def _pairs(
    first: Floats,
    first_rows: Ints,
    first_spans: Ints,
    second: Floats,
    second_rows: Ints,
    second_spans: Ints,
    min_iou: float,
) -> Floats:
    pairs, count, scratch = np.empty((len(first) + 16, 3)), 0, np.empty(SCRATCH)
    found = np.empty(len(second) + 1, np.int64)
    for span in range(len(first_spans)):
        asking = first_rows[first_spans[span, 0] : first_spans[span, 1]]
        stored = second_rows[second_spans[span, 0] : second_spans[span, 1]]
        queries, bounds = bounds_of(first, asking), bounds_of(second, stored)
        grid = build_grid(bounds)
        for a, i in enumerate(asking):
            near = candidates(grid, queries, a, min_iou, found)
            while count + near > len(pairs):
                pairs = np.concatenate((pairs, np.empty_like(pairs)))
            for slot in range(near):
                b = found[slot]
                shared = intersection(second, stored[b], first, i, scratch)
                iou = shared / (queries[a, 4] + bounds[b, 4] - shared)
                pairs[count, 0], pairs[count, 1], pairs[count, 2] = i, stored[b], iou
                count += iou > min_iou
    return pairs[:count]


def overlapping_pairs(
    first: Floats, first_group: Ints, second: Floats, second_group: Ints, min_iou: float = 0.0
) -> tuple[Ints, Ints, Floats]:
    """Return ``i, j, iou`` for corners of one group whose IoU exceeds ``min_iou``, in no order."""
    first_rows, first_starts, first_groups = _runs(first_group)
    second_rows, second_starts, second_groups = _runs(second_group)
    _, a, b = np.intersect1d(first_groups, second_groups, assume_unique=True, return_indices=True)
    first_spans = np.stack([first_starts[a], first_starts[a + 1]], axis=1)
    second_spans = np.stack([second_starts[b], second_starts[b + 1]], axis=1)
    pairs = _pairs(first, first_rows, first_spans, second, second_rows, second_spans, min_iou)
    return pairs[:, 0].astype(np.int64), pairs[:, 1].astype(np.int64), pairs[:, 2].copy()


@compiled
def _by_falling(score: Floats, rows: Ints) -> Ints:
    """Order rows by falling score, keeping ties in order: a radix sort, unless they are few."""
    if len(rows) < 256:
        return rows[np.argsort(-score[rows], kind="mergesort")]
    bits = (score[rows] + 0.0).view(np.int64)
    keys = bits ^ (~(bits >> 63) & np.iinfo(np.int64).max)  # as unsigned, these fall as scores rise
    other_keys, other_rows, rows = np.empty_like(keys), np.empty_like(rows), rows.copy()
    for shift in range(0, 64, 8):
        starts = np.zeros(257, np.int64)
        for key in keys:
            starts[(key >> shift & 255) + 1] += 1
        starts = np.cumsum(starts)
        for k, key in enumerate(keys):
            slot = starts[key >> shift & 255]
            other_keys[slot], other_rows[slot] = key, rows[k]
            starts[key >> shift & 255] += 1
        keys, rows, other_keys, other_rows = other_keys, other_rows, keys, rows
    return rows


@compiled
def _leaders(
    corners: Floats, score: Floats, member: Ints, order: Ints, starts: Ints, min_iou: float
) -> tuple[Ints, Floats]:
    leader, overlap = np.full(len(corners), -1, np.int64), np.ones(len(corners))
    scratch, found = np.empty(SCRATCH), np.empty(len(corners) + 1, np.int64)
    joined = np.full(member.max() + 1 if len(member) else 0, -1, np.int64)
    for run in range(len(starts) - 1):
        rows = _by_falling(score, order[starts[run] : starts[run + 1]])
        bounds = bounds_of(corners, rows)
        grid = build_grid(bounds)
        for a, i in enumerate(rows):
            if leader[i] >= 0:
                continue
            leader[i] = i
            for slot in range(candidates(grid, bounds, a, min_iou, found)):
                b = found[slot]
                j, rival = rows[b], -1
                if b <= a or leader[j] >= 0:
                    continue
                if len(member):
                    rival = joined[member[j]]
                    if rival >= 0 and leader[rival] != i:
                        rival = -1
                    if member[j] == member[i] or (
                        rival >= 0 and (-score[rival], rival) < (-score[j], j)
                    ):
                        continue
                shared = intersection(corners, j, corners, i, scratch)
                iou = shared / (bounds[a, 4] + bounds[b, 4] - shared)
                if iou > min_iou:
                    leader[j], overlap[j] = i, iou
                    if len(member):
                        joined[member[j]] = j
                    if rival >= 0:
                        leader[rival], overlap[rival] = -1, 1.0
    return leader, overlap


def leaders(
    corners: Floats, score: Floats, group: Ints, min_iou: float, member: Ints | None = None
) -> tuple[Ints, Floats]:
    """Cluster greedily. Return each box's leader, and its IoU with that leader.

    By falling score, the earlier row winning ties, each free box leads the free boxes whose IoU
    with it exceeds ``min_iou``. With ``member`` it takes only the best box of each other member.
    """
    order, starts, _ = _runs(group)
    member = np.empty(0, np.int64) if member is None else member
    return _leaders(corners, score, member, order, starts, float(min_iou))


def suppress(corners: Floats, score: Floats, group: Ints, max_iou: float) -> Ints:
    """Rotated NMS: return the rows that survive, in their original order."""
    leader, _ = leaders(corners, score, group, max_iou)
    return np.flatnonzero(leader == np.arange(len(leader)))
