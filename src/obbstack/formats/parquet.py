"""Parquet, the format in which a run keeps its boxes, and Arrow tables in general."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from obbstack.errors import InputError
from obbstack.files import read_bytes, replacing
from obbstack.formats.columns import names_and_codes, numbers, strings, to_arrow, to_numpy
from obbstack.formats.options import Options
from obbstack.formats.rows import Where, checked, is_set, located
from obbstack.formats.sources import Document
from obbstack.geometry.rectangles import to_corners
from obbstack.names import class_key, scene_of
from obbstack.table import COORDINATES, Boxes, concatenate

VERSION = 1
_SPELLINGS = {
    "scene": ("scene", "imageid", "image", "filename", "file", "imagename"),
    "label": ("label", "class", "classname", "category", "name"),
    "score": ("score", "confidence", "conf", "probability"),
    "w": ("w", "width"),
    "h": ("h", "height"),
}


def from_arrow(table: Any, source: str, where: Where, options: Options) -> Boxes:
    """Read boxes from columns of corners, or of centre, size and angle."""
    headers = {class_key(name): name for name in table.column_names}
    if len(headers) < table.num_columns:
        raise InputError(f"{source}: two columns have the same name")

    def header(name: str) -> str | None:
        return next(
            (headers[key] for key in _SPELLINGS.get(name, [class_key(name)]) if key in headers),
            None,
        )

    def column(name: str) -> Any:
        if (found := header(name)) is None:
            raise InputError(f"{source}: no '{name}' column among {', '.join(table.column_names)}")
        values = table[found].combine_chunks()
        if values.null_count:
            row = values.is_null().to_pylist().index(True)
            raise InputError(f"{where(row)}: {found} is empty or NaN")
        return values

    def texts(name: str) -> tuple[tuple[str, ...], Any]:
        return names_and_codes(column(name).cast("large_string"))

    if header("x1") or not header("cx"):
        corners = np.stack([numbers(column(name), where) for name in COORDINATES], axis=1).reshape(
            -1, 4, 2
        )
    else:
        unit = "angle_deg" if header("angle_deg") else "angle_rad"
        if not header(unit):
            raise InputError(
                f"{source}: name the angle's column angle_deg or angle_rad, for its unit"
            )
        sides = np.stack(
            [numbers(column(name), where) for name in ("cx", "cy", "w", "h", unit)], axis=1
        )
        corners = to_corners(sides * [1, 1, 1, 1, np.pi / 180 if unit == "angle_deg" else 1])
    columns: dict[str, Any] = {}
    if header("score"):
        columns["score"] = numbers(column("score"), where).copy()
    elif found := header("difficult"):
        flags = table[found].combine_chunks().cast("large_string")
        words, word = names_and_codes(flags.fill_null(strings([""])[0]))
        columns["difficult"] = np.array([is_set(each) for each in words], bool)[word]
    if "tile" in table.column_names and pa.types.is_integer(table["tile"].type):
        columns["tile"] = to_numpy(column("tile"))
    if header("votes"):
        words, word = texts("votes")
        columns["votes"] = np.array(words, object)[word]
    (scenes, scene), (classes, label) = texts("scene"), texts(options.class_column or "label")
    if "scene" not in headers:
        scenes = tuple(map(scene_of, scenes))
    return checked(Boxes(scenes, classes, scene, label, corners, columns), where, options)


def to_table(boxes: Boxes) -> Any:
    def named(names: Sequence[str], codes: Any) -> Any:
        return pa.DictionaryArray.from_arrays(
            to_arrow(codes.astype(np.int32)), strings(names).cast("string")
        )

    columns = {
        "scene": named(boxes.scenes, boxes.scene),
        "label": named(boxes.classes, boxes.label),
    }
    columns |= dict(zip(COORDINATES, map(to_arrow, boxes.corners.reshape(-1, 8).T), strict=True))
    columns |= {name: to_arrow(values) for name, values in boxes.columns.items()}
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def describe(boxes: Boxes) -> dict[str, Any]:
    """What a table knows that its rows do not show."""
    names = {
        "scenes": boxes.scenes,
        "classes": boxes.classes,
        "trained_on": sorted(boxes.trained_on),
    }
    return {"version": VERSION, "listed": boxes.listed, **names}


def with_description(boxes: Boxes, about: dict[str, Any], options: Options) -> Boxes:
    classes = sorted({*boxes.classes, *map(options.alias, about["classes"])})
    boxes = boxes.recode(sorted({*boxes.scenes, *about["scenes"]}), options.classes or classes)
    return replace(boxes, listed=about["listed"], trained_on=frozenset(about["trained_on"]))


def _read_one(document: Document, options: Options) -> Boxes:
    with located(document.where):
        try:
            table = pq.ParquetFile(pa.BufferReader(document.read())).read()
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{document.where}: not a readable Parquet file: {error}") from None
        about = json.loads((table.schema.metadata or {}).get(b"obbstack", "null"))
        if about and about["version"] > VERSION:
            raise InputError(f"{document.where}: written by a newer obbstack; upgrade to read it")
        boxes = from_arrow(
            table, document.where, lambda row: f"{document.where}, row {row + 1}", options
        )
        return with_description(boxes, about, options) if about else boxes


def read(documents: Sequence[Document], options: Options) -> Boxes:
    return concatenate([_read_one(document, options) for document in documents])


def is_ours(path: Path) -> bool:
    try:
        return b"obbstack" in (pq.read_schema(path).metadata or {})
    except pa.ArrowException:
        return False


def load(path: str | Path) -> Boxes:
    return _read_one(
        Document(str(path), "", ".parquet", partial(read_bytes, Path(path))), Options()
    )


def save(boxes: Boxes, path: str | Path) -> None:
    table = to_table(boxes).replace_schema_metadata({"obbstack": json.dumps(describe(boxes))})
    texts = [name for name in ("scene", "label", "votes") if name in table.column_names]
    with replacing(Path(path)) as temporary:
        pq.write_table(table, temporary, use_dictionary=texts)
