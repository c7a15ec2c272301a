"""Hits, misses and false alarms as map layers."""

from pathlib import Path

import numpy as np

from obbstack.errors import InputError
from obbstack.evaluation.diagnosis import KINDS, NO_ERROR, diagnose
from obbstack.files import replacing
from obbstack.formats import vector
from obbstack.formats.options import Options
from obbstack.table import Boxes


def write_error_layers(labels: Boxes, detections: Boxes, path: Path, options: Options) -> None:
    """Judge every detection at IoU 0.5, and write three layers of one GeoPackage."""
    if path.suffix.lower() != ".gpkg":
        raise InputError(f"{path}: the three layers need a GeoPackage, ending in .gpkg")
    found = diagnose(labels, detections)
    wrong = found.kind != NO_ERROR
    false = found.boxes.take(wrong)
    layers = {
        "hits": found.boxes.take(found.hit),
        "misses": labels.take(found.unfound(found.hit)),
        "false_alarms": false.with_columns(error=np.array(KINDS, object)[found.kind[wrong]]),
    }
    with replacing(path) as temporary:
        for name, boxes in layers.items():
            vector.write(boxes, temporary, options, "GPKG", name)
