"""LabelMe and X-AnyLabeling JSON, a file for each scene."""

import base64
import io
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from obbstack.files import parse_json
from obbstack.formats.masks import pixel_corners
from obbstack.formats.options import Options
from obbstack.formats.rows import Rows, located, rectangle, upright
from obbstack.formats.sources import Document
from obbstack.table import Boxes


def _outline(shape: dict[str, Any]) -> Any:
    kind, points = shape.get("shape_type") or "polygon", shape["points"]
    if kind == "circle":
        side = 2 * math.dist(*points)
        return rectangle(points[0][0], points[0][1], side, side)
    if kind == "mask":
        from PIL import Image

        mask = Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L")
        down, across = np.nonzero(np.asarray(mask))
        return pixel_corners(across, down) + np.floor(np.min(points, axis=0))
    if kind == "rectangle" and len(points) == 2:
        return upright(*points[0], *points[1])
    return points if kind in ("polygon", "rectangle", "rotation", "oriented_rectangle") else None


def read(documents: Sequence[Document], options: Options) -> Boxes:
    rows = Rows()
    for document in documents:
        rows.scenes.append(document.stem)
        with located(document.where):
            shapes = parse_json(document.text(), document.where)["shapes"]
        for number, shape in enumerate(shapes, 1):
            with located(where := f"{document.where}, shape {number}"):
                if (outline := _outline(shape)) is None:
                    rows.skipped.append(f"{where} ({shape['shape_type']})")
                else:
                    flag = shape.get("difficult") or (shape.get("flags") or {}).get("difficult")
                    rows.add(where, document.stem, shape["label"], outline, flag)
    return rows.finish(options)


def write(boxes: Boxes, options: Options) -> Iterator[tuple[str, str]]:
    for scene, held in boxes.by_scene():
        shapes = [
            {"label": boxes.classes[label], "points": corners.tolist(), "shape_type": "polygon"}
            | {"group_id": None, "flags": {"difficult": bool(hard)}}
            for label, corners, hard in zip(held.label, held.corners, held.difficult, strict=True)
        ]
        image = options.images[scene].name if scene in options.images else f"{scene}.png"
        content: dict[str, Any] = {
            "version": "5.0.0",
            "flags": {},
            "shapes": shapes,
            "imagePath": image,
            "imageData": None,
        }
        yield f"{scene}.json", json.dumps(content, ensure_ascii=False)
