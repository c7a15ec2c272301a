"""DOTA text: labels in a file for each scene, Task 1 results in a file for each class."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from obbstack.errors import InputError
from obbstack.formats.columns import names_and_codes, strings, to_arrow
from obbstack.formats.lines import Lines, format_lines
from obbstack.formats.options import Options
from obbstack.formats.rows import checked
from obbstack.formats.sources import Document
from obbstack.table import Boxes, concatenate

HEADER = r"#|[A-Za-z_ ]+:"  # imagesource, gsd and the like
_NUMBER = r"[-+]?[\d.]+(e[-+]?\d+)?"


def looks_like_yolo(line: str) -> bool:
    """A class number, then fractions of the image."""
    first, *rest = line.split() or [""]
    fractions = all(re.fullmatch(_NUMBER, word) and abs(float(word)) < 2 for word in rest)
    return first.isdigit() and len(rest) in (4, 5, 8, 9) and fractions and "." in line


def read_labels(documents: Sequence[Document], options: Options) -> Boxes:
    lines = Lines(documents, HEADER)
    if len(lines) and looks_like_yolo(lines.text[0].as_py()):
        raise InputError(f"{lines.where(0)}: this looks like a YOLO label, not a DOTA one")
    values, rest = lines.split(8, "x1 y1 x2 y2 x3 y3 x4 y4 class difficult")
    endings, ending = names_and_codes(rest)
    classes, flags = [], []
    for k, text in enumerate(endings):
        words = text.split()
        flagged = len(words) > 1 and re.fullmatch(r"[012](\.0*)?", words[-1])
        flags.append(bool(flagged) and float(words[-1]) > 0)
        words = words[:-1] if flagged else words
        classes.append(" ".join(words).strip("\"'"))
        # A stray coordinate, a score or a second box on the line would otherwise become a class.
        numeric = [word for word in words if re.fullmatch(_NUMBER, word)]
        if (
            len(words) > 1
            and numeric
            and (numeric != words[-1:] or not re.fullmatch(r"\d\d+", words[-1]))
        ):
            raise InputError(
                f"{lines.where(int((ending == k).argmax()))}: expected a class and a difficult flag "
                f"of 0, 1 or 2 after eight coordinates, but found '{text[:60]}'"
            )
    scenes, columns = tuple(d.stem for d in documents), {"difficult": np.array(flags, bool)[ending]}
    corners = values.reshape(-1, 4, 2).copy()
    labels = Boxes(scenes, tuple(classes), lines.document, ending, corners, columns, listed=True)
    return checked(labels, lines.where, options)


def read_results(documents: Sequence[Document], options: Options) -> Boxes:
    def read_class(document: Document) -> Boxes:
        lines = Lines([document])
        values, names = lines.split(9, "scene score x1 y1 x2 y2 x3 y3 x4 y4", text_first=True)
        scenes, scene = names_and_codes(names)
        label = re.sub("^task1_", "", document.stem, flags=re.IGNORECASE)
        corners, columns = values[:, 1:].copy().reshape(-1, 4, 2), {"score": values[:, 0].copy()}
        return checked(
            Boxes(scenes, (label,), scene, 0 * scene, corners, columns), lines.where, options
        )

    return concatenate([read_class(document) for document in documents])


def write(boxes: Boxes, options: Options) -> Iterator[tuple[str, str]]:
    if "score" not in boxes.columns:
        classes = strings(boxes.classes)
        for scene, held in boxes.by_scene():
            labels, flags = classes.take(to_arrow(held.label)), held.difficult.astype(np.int8)
            yield f"{scene}.txt", format_lines(*held.corners.reshape(-1, 8).T, labels, flags)
        return
    scenes = strings(boxes.scenes)
    for k, label in enumerate(boxes.classes):
        held = boxes.take(boxes.label == k)
        names = scenes.take(to_arrow(held.scene))
        yield f"Task1_{label}.txt", format_lines(names, held.score, *held.corners.reshape(-1, 8).T)
