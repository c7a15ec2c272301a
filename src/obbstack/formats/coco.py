"""COCO JSON: data sets with outlines, and the result lists of Ultralytics and MMRotate."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from obbstack.errors import InputError
from obbstack.files import parse_json
from obbstack.formats.masks import run_outline
from obbstack.formats.options import Options
from obbstack.formats.rows import Rows, located, rectangle
from obbstack.formats.sources import Document
from obbstack.geometry.overlap import areas
from obbstack.names import scene_of
from obbstack.table import Boxes


def _outline(annotation: dict[str, Any], where: str) -> Any:
    parts = annotation.get("segmentation")
    if isinstance(parts, dict):
        if isinstance(parts["counts"], str):
            raise InputError(f"{where}: a compressed mask; export the outlines as polygons")
        return run_outline(parts["counts"], parts["size"][0])[:, ::-1]  # runs go down the columns
    if parts:
        return np.hstack(parts)
    left, top, w, h = annotation["bbox"]
    turn = np.radians(float((annotation.get("attributes") or {}).get("rotation", 0)))  # from CVAT
    return rectangle(left + w / 2, top + h / 2, w, h, turn)


def read(documents: Sequence[Document], options: Options) -> Boxes:
    rows = Rows()
    for document in documents:
        with located(document.where):
            data = parse_json(document.text(), document.where)
            scenes = {image["id"]: scene_of(image["file_name"]) for image in data["images"]}
            classes = {category["id"]: str(category["name"]) for category in data["categories"]}
            if len({*scenes.values(), *rows.scenes}) < len(scenes) + len(rows.scenes):
                raise InputError(f"{document.where}: two images have the same name")
            rows.scenes += scenes.values()
            rows.classes += classes.values()
            for number, item in enumerate(data["annotations"], 1):
                with located(where := f"{document.where}, annotation {number}"):
                    names = scenes[item["image_id"]], classes[item["category_id"]]
                    flag = item.get("difficult") or item.get("iscrowd")
                    rows.add(where, *names, _outline(item, where), flag, item.get("score"))
    return rows.finish(options)


def read_results(documents: Sequence[Document], options: Options) -> Boxes:
    rows = Rows()
    for document in documents:
        for number, item in enumerate(parse_json(document.text(), document.where), 1):
            with located(where := f"{document.where}, detection {number}"):
                if "poly" in item or "rbox" in item:  # Ultralytics, which counts classes from 1
                    first, outline = 1, item.get("poly") or rectangle(*item["rbox"])
                elif len(item["bbox"]) in (5, 8):
                    first = 0
                    outline = item["bbox"] if len(item["bbox"]) == 8 else rectangle(*item["bbox"])
                else:
                    raise InputError(f"{where}: an upright COCO box, not a rotated one")
                scene = (
                    scene_of(item["file_name"]) if "file_name" in item else str(item["image_id"])
                )
                label = options.name_of(item["category_id"] - first, where)
                rows.add(where, scene, label, outline, score=float(item["score"]))
    rows.classes += options.names or ()
    return rows.finish(options, listed=False)


def write(boxes: Boxes, options: Options) -> str:
    images: list[dict[str, Any]] = []
    for k, scene in enumerate(boxes.scenes):
        known = scene in options.images
        images.append(
            {"id": k + 1, "file_name": options.images[scene].name if known else f"{scene}.png"}
        )
        if known or options.image_size:
            images[-1]["width"], images[-1]["height"] = options.size_of(scene, "writing COCO")
    low, high = boxes.corners.min(1), boxes.corners.max(1)
    columns = {
        "id": np.arange(len(boxes)) + 1,
        "image_id": boxes.scene + 1,
        "category_id": boxes.label + 1,
        "segmentation": boxes.corners.reshape(-1, 1, 8),
        "bbox": np.hstack([low, high - low]),
        "area": areas(boxes.corners),
        "iscrowd": np.zeros(len(boxes), int),
        **{name: boxes.columns[name] for name in ("score", "difficult") if name in boxes.columns},
    }
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    annotations = [dict(zip(columns, row, strict=True)) for row in values]
    categories = [{"id": k + 1, "name": name} for k, name in enumerate(boxes.classes)]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})
