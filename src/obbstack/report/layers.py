"""Hits, misses and false alarms as map layers."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from obbstack.errors import InputError
from obbstack.evaluation.diagnosis import KINDS, diagnose
from obbstack.files import replacing
from obbstack.formats import vector
from obbstack.formats.options import Options
from obbstack.table import Boxes


def write_error_layers(labels: Boxes, detections: Boxes, path: Path, options: Options) -> None:
    """Judge every detection at IoU 0.5, and write three layers of one GeoPackage."""
    if path.suffix.lower() != ".gpkg":
        raise InputError(f"{path}: the three layers need a GeoPackage, ending in .gpkg")
    found = diagnose(labels, detections)
    false = found.boxes.take(found.kind >= 0)
    layers = {
        "hits": found.boxes.take(found.hit),
        "misses": labels.take(found.unfound(found.hit)),
        "false_alarms": replace(
            false,
            columns={
                **false.columns,
                "error": np.array(KINDS, object)[found.kind[found.kind >= 0]],
            },
        ),
    }
    with replacing(path) as temporary:
        for name, boxes in layers.items():
            vector.write(boxes, temporary, options, "GPKG", name)
