"""CSV, as spreadsheets save it. A row with only a scene name marks a scene with no boxes."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from obbstack.errors import InputError
from obbstack.formats.columns import strings
from obbstack.formats.options import Options
from obbstack.formats.parquet import from_arrow
from obbstack.formats.sources import Document
from obbstack.names import FORMULA, as_text, scene_of
from obbstack.table import COORDINATES, Boxes, concatenate

_HEADER = re.compile(r"^(?=.*\b(x_?1|cx)\b).*$", re.IGNORECASE | re.MULTILINE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.IGNORECASE)


def _cleaned(cell: str, delimiter: str) -> str:
    cell = cell.strip()
    if cell[:1] == "'" and FORMULA.match(cell):
        return cell[1:]
    if delimiter != "," and "," in cell and _DECIMAL_COMMA.fullmatch(cell):
        return cell.replace(",", ".")
    return cell


def _read_one(document: Document, options: Options) -> Boxes:
    text = io.StringIO(document.text(), newline=None).read()
    header = _HEADER.search(text, 0, 1 << 16)  # titles may stand above it
    if header is None:
        raise InputError(f"{document.where}: no header line with x1 ... y4, or with cx, cy, w, h")
    delimiter, above = max(",;\t|", key=header[0].count), text.count("\n", 0, header.start())
    reader = csv.reader(
        io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True
    )
    rows, lines, empty_scenes = [], [], []
    try:
        names = [name.strip() for name in next(reader)]
        for row in reader:
            cells = [_cleaned(cell, delimiter) for cell in row]
            if not any(cells) or cells == names:
                continue
            if len(cells) == len(names) and names[0].lower() == "scene" and not any(cells[1:]):
                empty_scenes.append(scene_of(cells[0]))
                continue
            if any(cells[len(names) :]):
                raise csv.Error(f"{len(cells)} fields under {len(names)} headers")
            rows.append(cells[: len(names)] + [""] * (len(names) - len(cells)))
            lines.append(above + reader.line_num)
    except csv.Error as error:
        raise InputError(f"{document.where}, line {above + reader.line_num}: {error}") from None
    named = [k for k, name in enumerate(names) if name]
    table = pa.Table.from_arrays(
        [strings([row[k] for row in rows]) for k in named], [names[k] for k in named]
    )
    boxes = from_arrow(
        table, document.where, lambda row: f"{document.where}, line {lines[row]}", options
    )
    return replace(boxes.recode(sorted({*boxes.scenes, *empty_scenes})), listed=False)


def read(documents: Sequence[Document], options: Options) -> Boxes:
    return concatenate([_read_one(document, options) for document in documents])


def write(boxes: Boxes, options: Options) -> str:
    scenes, classes = ([as_text(name) for name in names] for names in (boxes.scenes, boxes.classes))
    columns = [[scenes[k] for k in boxes.scene], [classes[k] for k in boxes.label]]
    columns += boxes.corners.reshape(-1, 8).T.tolist()
    for values in boxes.columns.values():
        cells = (values.astype(int) if values.dtype == bool else values).tolist()
        columns.append(list(map(as_text, cells)) if values.dtype == object else cells)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["scene", "label", *COORDINATES, *boxes.columns])
    writer.writerows(zip(*columns, strict=True))
    used = set(boxes.scene.tolist())
    writer.writerows(
        [name] + [""] * (len(columns) - 1) for k, name in enumerate(scenes) if k not in used
    )
    return text.getvalue()
