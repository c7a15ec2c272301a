"""CVAT's XML for images: rotated boxes, polygons, ellipses and masks."""

import math
from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element

from obbstack.errors import InputError
from obbstack.formats.masks import run_outline
from obbstack.formats.options import Options
from obbstack.formats.rows import Rows, located, rectangle
from obbstack.formats.sources import Document
from obbstack.formats.xml_tree import parse
from obbstack.names import scene_of
from obbstack.table import Boxes


def _outline(shape: Element) -> Any:
    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    turn = math.radians(float(shape.get("rotation", 0)))
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        return rectangle((left + right) / 2, (top + bottom) / 2, right - left, bottom - top, turn)
    if shape.tag == "ellipse":
        cx, cy, rx, ry = numbers("cx", "cy", "rx", "ry")
        return rectangle(cx, cy, 2 * rx, 2 * ry, turn)
    if shape.tag == "polygon":
        return [point.split(",") for point in shape.attrib["points"].split(";")]
    if shape.tag == "mask":
        runs = [int(run) for run in shape.attrib["rle"].split(",")]
        return run_outline(runs, int(shape.attrib["width"])) + numbers("left", "top")
    return None


def read(documents: Sequence[Document], options: Options) -> Boxes:
    rows = Rows()
    for document in documents:
        root = parse(document)
        if root.find("track") is not None:
            raise InputError(f"{document.where}: holds video tracks; export as 'CVAT for images'")
        for image in root.iterfind("image"):
            rows.scenes.append(scene := scene_of(image.get("name", "")))
            for number, shape in enumerate(image, 1):
                with located(where := f"{document.where}, image {scene}, shape {number}"):
                    if (outline := _outline(shape)) is None:
                        rows.skipped.append(f"{where} ({shape.tag})")
                    else:
                        flag = shape.findtext("attribute[@name='difficult']")
                        rows.add(where, scene, shape.attrib["label"], outline, flag)
    return rows.finish(options)
