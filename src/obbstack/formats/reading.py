"""Reading labels or detections from any file, folder or zip archive."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np

from obbstack.errors import InputError, suggest
from obbstack.files import read_text
from obbstack.formats import dota, yolo
from obbstack.formats.options import Options
from obbstack.formats.sources import Document, find_images, open_documents, require_distinct
from obbstack.table import Boxes, concatenate

Kind = Literal["labels", "detections"]
# Format: module, function, suffixes. Modules are imported on use, to keep commands quick to start.
READERS = {
    "dota": ("dota", "read_labels", (".txt",)),
    "task1": ("dota", "read_results", (".txt",)),
    "yolo": ("yolo", "read", (".txt",)),
    **dict.fromkeys(("fair1m", "hrsc", "dior", "rolabelimg"), ("scene_xml", "read", (".xml",))),
    "cvat": ("cvat", "read", (".xml",)),
    "coco": ("coco", "read", (".json",)),
    **dict.fromkeys(("ultralytics", "mmrotate"), ("coco", "read_results", (".json",))),
    "label-studio": ("label_studio", "read", (".json",)),
    "labelme": ("labelme", "read", (".json",)),
    "csv": ("csv_table", "read", (".csv", ".tsv")),
    "parquet": ("parquet", "read", (".parquet",)),
}
SUFFIXES = {suffix for *_, suffixes in READERS.values() for suffix in suffixes}
DATA_FILE = (".yaml", ".yml")


def _text_format(documents: Sequence[Document], kind: Kind | None) -> str:
    if any(document.stem.lower().startswith("task1_") for document in documents):
        return "task1"
    lines = (line.strip() for document in documents for line in document.text().splitlines())
    first = next((line for line in lines if line and not re.match(dota.HEADER, line)), "")
    if dota.looks_like_yolo(first):
        return "yolo"
    # Task 1 files named by class alone end in a coordinate, where labels have their class.
    scored = re.search(r"(\s+[-+\d.e]+){9}$", first)
    return "task1" if kind == "detections" and (scored or not first) else "dota"


def _find_format(documents: Sequence[Document], kind: Kind | None) -> str:
    """Tell the format from the commonest kind of file."""
    suffix = Counter(d.suffix for d in documents if d.suffix in SUFFIXES).most_common(1)[0][0]
    documents = [document for document in documents if document.suffix == suffix]
    if suffix == ".txt":
        return _text_format(documents, kind)
    if suffix not in (".xml", ".json"):
        return "parquet" if suffix == ".parquet" else "csv"
    text = documents[0].text()
    if suffix == ".xml":
        return "cvat" if re.search(r"<annotations[\s>]", text) else "fair1m"
    if text.lstrip().startswith("["):
        return "label-studio" if '"annotations"' in text else "mmrotate"
    if '"FeatureCollection"' in text:
        return "vector"
    return "labelme" if '"shapes"' in text else "coco"


def _read_data_file(path: Path, options: Options) -> Boxes:
    """Read the labels of every split of a YOLO data set."""
    names, parts = options.names or yolo.parse_names(read_text(path), str(path)), []
    for folder in dict.fromkeys(
        folder for split in yolo.data_folders(path).values() for folder in split
    ):
        if (labels := yolo.labels_beside(folder)).is_dir():
            parts.append(
                read(
                    labels,
                    "labels",
                    replace(options, format="yolo", names=names, images=find_images(folder)),
                )
            )
    if not parts:
        raise InputError(f"{path}: found no `labels` folder beside its `images` folders")
    return concatenate(parts)


def _read(path: Path, kind: Kind | None, options: Options) -> Boxes:
    if options.format not in (None, "vector", *READERS):
        raise InputError(
            f"unknown format '{options.format}'. {suggest(str(options.format), READERS)}"
        )
    if path.suffix.lower() in DATA_FILE:
        return _read_data_file(path, options)
    if path.suffix.lower() in (".pkl", ".pickle"):
        raise InputError(
            f"{path}: a pickle can run code and is never opened; dump text or JSON instead"
        )
    with open_documents(path) as everything:
        named = [
            d
            for d in everything
            if d.suffix in DATA_FILE or (d.stem, d.suffix) == ("classes", ".txt")
        ]
        documents = [d for d in everything if d.suffix in SUFFIXES and d not in named]
        layers = [d for d in everything if d.suffix == ".shp"]
        if not documents and not layers and (path.is_dir() or path.suffix.lower() == ".zip"):
            raise InputError(
                f"{path}: holds no {kind or 'label or result'} files ({', '.join(sorted(SUFFIXES))})"
            )
        chosen = options.format or (
            _find_format(documents, kind) if documents and not layers else "vector"
        )
        if chosen == "vector":
            from obbstack.formats import vector

            return vector.read(path, options, scored=kind != "labels")
        if chosen == "yolo" and named and options.names is None:
            options = replace(options, names=yolo.parse_names(named[0].text(), named[0].where))
        module, function, suffixes = READERS[chosen]
        documents = [document for document in documents if document.suffix in suffixes]
        if chosen == "task1":
            documents = [d for d in documents if d.stem.lower().startswith("task1_")] or documents
        if not documents:
            raise InputError(
                f"{path}: holds no {suffixes[0]} file, which the {chosen} format needs"
            )
        if chosen != "coco":
            require_distinct(documents)
        reader: Callable[..., Boxes] = getattr(
            import_module(f"obbstack.formats.{module}"), function
        )
        return reader(documents, options)


def as_kind(boxes: Boxes, kind: Kind | None, source: object) -> Boxes:
    """Refuse labels where detections are wanted, and the reverse."""
    if kind is None or ("score" in boxes.columns) == (kind == "detections"):
        return boxes
    if len(boxes) and kind == "labels":
        raise InputError(f"{source}: has scores, so it holds detections and not labels")
    if len(boxes):
        raise InputError(
            f"{source}: has no scores, so it cannot be detections (Ultralytics needs save_conf)"
        )
    columns: dict[str, Any] = (
        {"difficult": np.empty(0, bool)} if kind == "labels" else {"score": np.empty(0)}
    )
    return replace(boxes, columns=columns)


def read(path: Path, kind: Kind | None = None, options: Options | None = None) -> Boxes:
    """Read boxes, finding the format from the content. ``kind`` says which are expected."""
    return as_kind(_read(path, kind, options or Options()), kind, path)
