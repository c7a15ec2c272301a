"""The box table that carries labels and detections from reader to writer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obbstack.arrays import Floats, Ints, Mask

COORDINATES = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")


@dataclass(frozen=True)
class Boxes:
    """Quadrilaterals in scene pixels; ``scene`` and ``label`` index ``scenes`` and ``classes``.

    ``scenes`` and ``classes`` may hold names that no row uses: an empty scene, a class that was
    never found. ``listed`` says that ``scenes`` names every scene that was looked at, so that
    any other scene is "never looked" and not "found nothing". ``trained_on`` names the scenes
    that a detector is known to have learned from.
    """

    scenes: tuple[str, ...]
    classes: tuple[str, ...]
    scene: Ints
    label: Ints
    corners: Floats
    columns: Mapping[str, NDArray[Any]]
    listed: bool = False
    trained_on: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return len(self.scene)

    @property
    def score(self) -> Floats:
        return self.columns["score"]

    @property
    def difficult(self) -> Mask:
        return self.columns.get("difficult", np.zeros(len(self), bool))

    @property
    def group(self) -> Ints:
        """One number for each pair of scene and class."""
        return self.scene * len(self.classes) + self.label

    def take(self, rows: Ints | Mask) -> "Boxes":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return replace(
            self,
            scene=self.scene[rows],
            label=self.label[rows],
            corners=self.corners.take(rows, axis=0),
            columns={name: column[rows] for name, column in self.columns.items()},
        )

    def with_columns(self, **columns: NDArray[Any]) -> "Boxes":
        return replace(self, columns={**self.columns, **columns})

    def by_scene(self) -> Iterator[tuple[str, "Boxes"]]:
        """Yield every scene's name and rows, empty scenes included."""
        order = np.argsort(self.scene, kind="stable")
        starts = np.searchsorted(self.scene[order], np.arange(len(self.scenes) + 1))
        for k, name in enumerate(self.scenes):
            yield name, self.take(order[starts[k] : starts[k + 1]])

    def recode(
        self, scenes: Iterable[str] | None = None, classes: Iterable[str] | None = None
    ) -> "Boxes":
        """Index other lists of names, dropping the rows whose scene or class they lack."""
        scenes = self.scenes if scenes is None else tuple(scenes)
        classes = self.classes if classes is None else tuple(classes)
        if (scenes, classes) == (self.scenes, self.classes):
            return self
        scene = positions(self.scenes, scenes)[self.scene]
        label = positions(self.classes, classes)[self.label]
        recoded = replace(self, scenes=scenes, classes=classes, scene=scene, label=label)
        known = (scene >= 0) & (label >= 0)
        return recoded if known.all() else recoded.take(known)

    def rename(
        self, scenes: Sequence[str] | None = None, classes: Sequence[str] | None = None
    ) -> "Boxes":
        """Give each scene or class a new name. Those that get the same name become one."""
        scenes, scene = encode(self.scenes if scenes is None else scenes)
        classes, label = encode(self.classes if classes is None else classes)
        return replace(
            self, scenes=scenes, classes=classes, scene=scene[self.scene], label=label[self.label]
        )


def positions(names: Iterable[str], among: Sequence[str]) -> Ints:
    """Return where each name stands in another list, or -1."""
    index = {name: position for position, name in enumerate(among)}
    return np.array([index.get(name, -1) for name in names], np.int64)


def encode(names: Sequence[str]) -> tuple[tuple[str, ...], Ints]:
    """Return the distinct names, sorted, and each name's index among them."""
    distinct = tuple(sorted(set(names)))
    return distinct, positions(names, distinct)


def concatenate(tables: Sequence[Boxes]) -> Boxes:
    """Join tables, keeping the columns that all of them have."""
    # Parts of one table share its names, of which there may be very many.
    distinct = {id(table.scenes): table.scenes for table in tables}.values()
    scenes = tuple(sorted({name for names in distinct for name in names}))
    classes = tuple(sorted({name for table in tables for name in table.classes}))
    tables = [table.recode(scenes, classes) for table in tables]
    shared = [name for name in tables[0].columns if all(name in table.columns for table in tables)]
    return Boxes(
        scenes,
        classes,
        np.concatenate([table.scene for table in tables]),
        np.concatenate([table.label for table in tables]),
        np.concatenate([table.corners for table in tables]),
        {name: np.concatenate([table.columns[name] for table in tables]) for name in shared},
        listed=all(table.listed for table in tables),
        trained_on=frozenset().union(*(table.trained_on for table in tables)),
    )
