"""Label Studio's JSON export, whose positions are percentages of the image."""

import math
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import numpy as np

from obbstack.errors import InputError
from obbstack.files import parse_json
from obbstack.formats.options import Options
from obbstack.formats.rows import Rows, located, rectangle
from obbstack.formats.sources import Document
from obbstack.names import scene_of
from obbstack.table import Boxes


def _outline(result: dict[str, Any]) -> Any:
    value = result["value"]
    if result["type"] not in ("rectanglelabels", "polygonlabels"):
        return None
    size = np.array([result["original_width"], result["original_height"]]) / 100
    if "points" in value:
        return np.array(value["points"]) * size
    w, h = np.array([value["width"], value["height"]]) * size
    corners = rectangle(0, 0, w, h, math.radians(value.get("rotation", 0)))
    return corners - corners[0] + np.array([value["x"], value["y"]]) * size  # turned about x, y


def _scene(task: dict[str, Any], options: Options) -> str:
    address = task["data"].get("image") or next(iter(task["data"].values()))
    scene = scene_of(re.sub(r"\?.*", "", unquote(address).split("?d=")[-1]))
    # Uploads get a random prefix, which the user's own copy of the image lacks.
    original = re.sub(r"^[0-9a-f]{8}-", "", scene)
    return original if scene not in options.images and "/upload/" in address else scene


def read(documents: Sequence[Document], options: Options) -> Boxes:
    rows = Rows()
    for document in documents:
        for number, task in enumerate(parse_json(document.text(), document.where), 1):
            with located(where := f"{document.where}, task {number}"):
                done = [each for each in task["annotations"] if not each.get("was_cancelled")]
                done = [each for each in done if each.get("ground_truth")] or done
                if len(done) > 1:
                    raise InputError(
                        f"{where}: has {len(done)} annotations; mark one as ground truth"
                    )
                for annotation in done:  # a task that nobody annotated is not background
                    rows.scenes.append(scene := _scene(task, options))
                    for result in annotation["result"]:
                        if "value" not in result or (outline := _outline(result)) is None:
                            rows.skipped.append(f"{where} ({result['type']})")
                        else:
                            rows.add(where, scene, result["value"][result["type"]][0], outline)
    return rows.finish(options)
