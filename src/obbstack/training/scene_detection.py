"""Running members straight over scenes, with no stored tiles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from obbstack.imagery.merging import merge_tiles
from obbstack.imagery.scenes import Scene
from obbstack.imagery.store import PLACE
from obbstack.imagery.streaming import TileStream
from obbstack.progress import Progress
from obbstack.settings import Merging, Radiometry, Tiling
from obbstack.table import Boxes
from obbstack.training.detection import Member
from obbstack.training.found import Found, join

BATCHES_A_PORTION = 16  # a GPU idles while the first batch of each is packed, and the last unpacked


class SceneMember(NamedTuple):
    member: Member
    tiling: Tiling
    merging: Merging

    def merged(self, names: Sequence[str], found: Found, entries: list[dict[str, Any]]) -> Boxes:
        def column(key: str) -> NDArray[Any]:
            return np.array([entry[key] for entry in entries])[found.tile]

        boxes = self.member.boxes(found, tuple(names), column("scene").astype(np.int64))
        return merge_tiles(boxes, {key: column(key) for key in PLACE}, self.merging)


def detect_scenes(
    scenes: Mapping[str, Scene], members: Sequence[SceneMember], radiometry: Radiometry
) -> Iterator[list[Boxes]]:
    """Yield each member's merged boxes, for one group of consecutive scenes after another.

    Members that tile alike share the reading, and small scenes share batches.
    """
    predictors = [each.member.predictor for each in members]
    pixels = BATCHES_A_PORTION * predictors[0].pixels_per_batch
    tilings = [each.tiling for each in members]
    stream = TileStream(scenes, tilings, radiometry, pixels, torch.get_num_threads())
    for predictor, tiling in zip(predictors, tilings, strict=True):
        predictor.expect(stream.shapes[tiling].elements())
    progress, done = Progress("tiles", sum(x.total() for x in stream.shapes.values())), 0
    for names, portions in stream:
        entries: list[dict[str, Any]] = []
        parts: list[list[Found]] = [[] for _ in members]
        for tiling, tiles in portions:
            for predictor, own, found in zip(predictors, tilings, parts, strict=True):
                if own == tiling:
                    more = predictor.find(pixels for _, pixels in tiles)
                    found.append(more._replace(tile=more.tile + len(entries)))
            entries += (entry for entry, _ in tiles)
            progress.update(done + len(entries))
            tiles.clear()  # or three portions would be in memory at once
        done += len(entries)
        for predictor in predictors:
            predictor.warn_of_caps()
        yield [
            each.merged(names, join(found), entries)
            for each, found in zip(members, parts, strict=True)
        ]
