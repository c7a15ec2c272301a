"""All members' boxes in one table, and their clusters."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from obbstack.arrays import Floats, Ints, Mask
from obbstack.errors import InputError
from obbstack.geometry.averaging import average_rectangles, number_clusters
from obbstack.geometry.moments import equivalent_rectangles
from obbstack.geometry.neighbours import leaders
from obbstack.geometry.rectangles import to_corners
from obbstack.table import Boxes, concatenate, positions

MAX_MEMBERS = 62  # a cluster's voters are the bits of one integer


@dataclass(frozen=True)
class Pool:
    members: tuple[str, ...]
    boxes: Boxes
    member: Ints
    looked: Mask  # (members, scenes); false only where a member is known never to have looked

    def take(self, rows: Mask) -> "Pool":
        return replace(self, boxes=self.boxes.take(rows), member=self.member[rows])

    def only(self, names: Sequence[str]) -> "Pool":
        """The named members, in that order."""
        if tuple(names) == self.members:
            return self
        member = positions(self.members, names)[self.member]
        rows = np.argsort(member, kind="stable")[np.count_nonzero(member < 0) :]
        return Pool(
            tuple(names),
            self.boxes.take(rows),
            member[rows],
            self.looked[positions(names, self.members)],
        )

    def by_member(self) -> dict[str, Boxes]:
        return {name: self.boxes.take(self.member == m) for m, name in enumerate(self.members)}

    @cached_property
    def finds(self) -> Mask:
        """``(members, classes)``: whether a member has any box of a class."""
        found = np.zeros((len(self.members), len(self.boxes.classes)), bool)
        found[self.member, self.boxes.label] = True
        return found


def make_pool(
    members: Mapping[str, Boxes],
    scenes: Iterable[str] | None = None,
    classes: Iterable[str] | None = None,
) -> Pool:
    """Pool detections over the given scenes and classes, or over all that any member has."""
    if not 0 < len(members) <= MAX_MEMBERS:
        raise InputError(f"an ensemble has 1 to {MAX_MEMBERS} members, not {len(members)}")
    tables = [replace(table, columns={"score": table.score}) for table in members.values()]
    boxes = concatenate(tables)
    member = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    boxes = replace(boxes, columns={"score": boxes.score, "member": member}).recode(scenes, classes)
    looked = np.array([(positions(boxes.scenes, t.scenes) >= 0) | (not t.listed) for t in tables])
    return Pool(
        tuple(members),
        replace(boxes, columns={"score": boxes.score}),
        boxes.columns["member"],
        looked,
    )


@dataclass(frozen=True)
class Clusters:
    """Boxes that describe one object, at most one from each member."""

    pool: Pool
    leader: Ints  # each cluster's leading row
    of: Ints  # each row's cluster
    overlap: Floats  # each row's IoU with its leader

    def __len__(self) -> int:
        return len(self.leader)

    def sum(self, values: Floats | None = None) -> Floats:
        return np.bincount(self.of, values, len(self)).astype(np.float64, copy=False)

    def by_member(self, values: Floats, absent: float) -> Floats:
        """Spread one value a row into ``(members, clusters)``."""
        table = np.full((len(self.pool.members), len(self)), absent)
        table[self.pool.member, self.of] = values
        return table

    def average(self, weight: Floats) -> Floats:
        """Return the corners of each cluster's weighted mean rectangle."""
        rectangles = equivalent_rectangles(self.pool.boxes.corners)
        return to_corners(average_rectangles(rectangles, weight, self.of, len(self)))

    def fused(self, score: Floats, corners: Floats | None = None) -> Boxes:
        """Return a box for each cluster, the leader's unless given, and who voted for it."""
        boxes, names = self.pool.boxes, self.pool.members
        bits = np.zeros(len(self), np.int64)
        np.bitwise_or.at(bits, self.of, 1 << self.pool.member)
        kinds = np.unique(bits)
        votes = ["+".join(name for m, name in enumerate(names) if kind >> m & 1) for kind in kinds]
        return replace(
            boxes,
            scene=boxes.scene[self.leader],
            label=boxes.label[self.leader],
            corners=boxes.corners.take(self.leader, axis=0) if corners is None else corners,
            columns={
                "score": score,
                "votes": np.array(votes, object)[np.searchsorted(kinds, bits)],
            },
        )


def cluster(
    pool: Pool, min_iou: float, priority: Floats | None = None, exclusive: bool = True
) -> Clusters:
    """Cluster each scene and class by falling ``priority``, which is the raw score by default.

    Unless ``exclusive``, a leader takes every box that it overlaps, as in NMS.
    """
    boxes, member = pool.boxes, pool.member if exclusive else None
    priority = boxes.score if priority is None else priority
    leader, overlap = leaders(boxes.corners, priority, boxes.group, min_iou, member)
    return Clusters(pool, *number_clusters(leader), overlap)
