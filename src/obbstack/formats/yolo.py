"""YOLO OBB text, as Ultralytics reads labels and writes predictions, and its data file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from obbstack.errors import InputError
from obbstack.files import parse_yaml, read_text
from obbstack.formats.columns import numbers
from obbstack.formats.lines import Lines, format_lines
from obbstack.formats.options import Options
from obbstack.formats.rows import checked, located
from obbstack.formats.sources import Document
from obbstack.table import Boxes


def parse_names(text: str, where: str) -> tuple[str, ...]:
    """Read class names from a data file's ``names``, or from one name a line."""
    if not where.lower().endswith((".yaml", ".yml")):
        return tuple(line.strip() for line in text.splitlines() if line.strip())
    with located(where):
        names = parse_yaml(text, where)["names"]
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(names))]
        return tuple(map(str, names))


def data_folders(path: Path) -> dict[str, list[Path]]:
    """Return the image folders of each split that a data file names."""
    with located(str(path)):
        data = parse_yaml(read_text(path), path)
        root = Path(data.get("path") or ".")
        # Ultralytics resolves `path` against a setting of its own, so exports disagree about it.
        bases = [path.parent / root, path.parent]
        folders: dict[str, list[Path]] = {}
        for split in ("train", "val", "test"):
            listed = data.get(split) or []
            for folder in [listed] if isinstance(listed, str) else listed:
                places = [Path(base, folder) for base in bases] + [
                    path.parent / folder.removeprefix("../")
                ]
                found = next((place for place in places if place.is_dir()), None)
                if found is None:
                    raise InputError(f"{path}: the {split} folder {places[0]} does not exist")
                folders.setdefault(split, []).append(found)
    return folders


def labels_beside(images: Path) -> Path:
    """The label folder of an image folder: its last `images` becomes `labels`."""
    parts = list(images.parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def read(documents: Sequence[Document], options: Options) -> Boxes:
    lines = Lines(documents)
    scored = len(lines) > 0 and len(lines.text[0].as_py().split()) == 10
    values, last = lines.split(8 + scored, "class x1 y1 x2 y2 x3 y3 x4 y4" + " score" * scored)
    values = np.column_stack([values, numbers(last, lines.where)])
    kinds, first, label = np.unique(values[:, 0], return_index=True, return_inverse=True)
    names = [
        options.name_of(int(kind) if kind % 1 == 0 else -1, lines.where(row))
        for kind, row in zip(kinds, first, strict=True)
    ]
    sizes = np.ones((len(documents), 1, 2))
    for k in np.unique(lines.document):
        sizes[k] = options.size_of(documents[k].stem, documents[k].where)
    corners = values[:, 1:9].reshape(-1, 4, 2) * sizes[lines.document]
    scenes, classes = tuple(d.stem for d in documents), (*names, *(options.names or ()))
    columns = {"score": values[:, 9].copy()} if scored else {}
    boxes = checked(
        Boxes(scenes, classes, lines.document, label, corners, columns), lines.where, options
    )
    if scored:  # Ultralytics appends to the files of an earlier run
        rows = np.column_stack([lines.document, values])
        return boxes.take(np.sort(np.unique(rows, axis=0, return_index=True)[1]))
    # An image without a label file is background.
    return replace(
        boxes.recode(sorted({*boxes.scenes, *options.images})), listed=bool(options.images)
    )


def write(boxes: Boxes, options: Options) -> Iterator[tuple[str, str]]:
    yield "data.yaml", f"names: {json.dumps(boxes.classes, ensure_ascii=False)}\n"
    for scene, held in boxes.by_scene():
        fractions = (held.corners / options.size_of(scene, "writing YOLO text")).reshape(-1, 8)
        score = [held.score] if "score" in held.columns else []
        yield f"{scene}.txt", format_lines(held.label, *fractions.T, *score)
