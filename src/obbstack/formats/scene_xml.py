"""XML with a file for each scene: FAIR1M, HRSC2016, DIOR-R and roLabelImg."""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from obbstack.errors import InputError
from obbstack.formats.options import Options
from obbstack.formats.rows import Rows, located, rectangle, upright
from obbstack.formats.sources import Document
from obbstack.formats.xml_tree import append, parse, required, serialise
from obbstack.table import Boxes

DIOR_CORNERS = [
    f"{axis}_{corner}"
    for corner in ("left_top", "right_top", "right_bottom", "left_bottom")
    for axis in "xy"
]


def _numbers(element: Element, prefix: str, names: Sequence[str]) -> list[float]:
    return [float(required(element, prefix + name)) for name in names]


def _shape(item: Element) -> tuple[str, Any]:
    """Return an object's class and outline, in whichever dialect it is."""
    if item.tag == "HRSC_Object":  # the benchmark scores all ship types as one class
        return "ship", rectangle(*_numbers(item, "mbox_", ["cx", "cy", "w", "h", "ang"]))
    if item.find("points") is not None:
        points = [(point.text or "").split(",") for point in item.iterfind("points/point")]
        return required(item, "possibleresult/name"), [(float(x), float(y)) for x, y in points]
    label = required(item, "name")
    if item.find("robndbox/cx") is not None:
        return label, rectangle(*_numbers(item, "robndbox/", ["cx", "cy", "w", "h", "angle"]))
    if item.find("robndbox") is not None:
        return label, _numbers(item, "robndbox/", DIOR_CORNERS)
    return label, upright(*_numbers(item, "bndbox/", ["xmin", "ymin", "xmax", "ymax"]))


def read(documents: Sequence[Document], options: Options) -> Boxes:
    rows = Rows()
    for document in documents:
        root = parse(document)
        if root.tag not in ("annotation", "HRSC_Image"):
            raise InputError(
                f"{document.where}: <{root.tag}> is not the root of a known label format"
            )
        rows.scenes.append(document.stem)
        for number, item in enumerate((*root.iter("object"), *root.iter("HRSC_Object")), 1):
            with located(where := f"{document.where}, object {number}"):
                flag = item.findtext("difficult")
                score = item.findtext("possibleresult/probability")
                rows.add(where, document.stem, *_shape(item), flag, score)
    return rows.finish(options)


def write_fair1m(boxes: Boxes, options: Options) -> Iterator[tuple[str, str]]:
    research = {"version": "1.0", "provider": "NULL", "author": "NULL", "pluginname": "FAIR1M"}
    for scene, held in boxes.by_scene():
        root = Element("annotation")
        append(root, "source", {"filename": f"{scene}.tif", "origin": "GF2/GF3"})
        append(root, "research", research | {"pluginclass": "object detection", "time": "2021-03"})
        objects = append(root, "objects", {})
        for row, corners in enumerate(held.corners.tolist()):
            result: dict[str, Any] = {"name": boxes.classes[held.label[row]]}
            if "score" in held.columns:
                result["probability"] = held.score[row]
            fields = {"coordinate": "pixel", "type": "rectangle", "description": "None"}
            item = append(objects, "object", fields | {"possibleresult": result})
            points = append(item, "points", {})
            for x, y in (*corners, corners[0]):
                append(points, "point", f"{x},{y}")
            if held.difficult[row]:
                append(item, "difficult", 1)
        yield f"{scene}.xml", serialise(root)


def write_dior(boxes: Boxes, options: Options) -> Iterator[tuple[str, str]]:
    for scene, held in boxes.by_scene():
        root = Element("annotation")
        append(root, "filename", f"{scene}.jpg")
        for label, corners, hard in zip(held.label, held.corners, held.difficult, strict=True):
            box = dict(zip(DIOR_CORNERS, corners.ravel().tolist(), strict=True))
            fields = {"type": "robndbox", "name": boxes.classes[label], "difficult": int(hard)}
            append(root, "object", fields | {"robndbox": box})
        yield f"{scene}.xml", serialise(root)
