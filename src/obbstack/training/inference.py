"""Running a trained detector over tiles, in batches and in several views."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from obbstack.arrays import Floats, Ints
from obbstack.detectors.base import Candidates, Detector
from obbstack.errors import ObbstackError
from obbstack.geometry.averaging import average_rectangles, number_clusters
from obbstack.geometry.neighbours import leaders
from obbstack.geometry.overlap import areas
from obbstack.geometry.rectangles import to_corners, to_rectangles, untangle
from obbstack.progress import log
from obbstack.settings import Inference
from obbstack.training.devices import mixed_precision

MOST_PLACES = 1 << 14  # examined in one tile; several times the most crowded tile of DOTA
# (transposed, mirrored in x, mirrored in y); each prefix of 2, 4 or 8 is a group of symmetries.
VIEWS = ((0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1), (1, 0, 0), (1, 1, 1))
VIEW_IOU = 0.4


class Found(NamedTuple):
    """Detections in tile pixels."""

    tile: Ints
    label: Ints
    score: Floats
    corners: Floats

    def take(self, rows: Ints) -> "Found":
        return Found(self.tile[rows], self.label[rows], self.score[rows], self.corners[rows])

    @property
    def group(self) -> Ints:
        return self.tile * (self.label.max(initial=0) + 1) + self.label


def join(parts: Iterable[Found]) -> Found:
    nothing = Found(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty((0, 4, 2)))
    return Found(*(np.concatenate(column) for column in zip(nothing, *parts, strict=True)))


def _averaged(found: Found, weight: Floats, cluster: Ints, count: int) -> Floats:
    return to_corners(average_rectangles(to_rectangles(found.corners), weight, cluster, count))


def _batches(
    tiles: Iterable[NDArray[np.uint8]], pixels_per_batch: int
) -> Iterator[tuple[Ints, Tensor]]:
    """Batch tiles of one padded shape, so that no tile's result depends on its neighbours."""
    waiting: dict[tuple[int, int], dict[int, NDArray[np.uint8]]] = {}

    def release(shape: tuple[int, int]) -> tuple[Ints, Tensor]:
        held = waiting.pop(shape)
        batch = np.zeros((len(held), *shape, 3), np.uint8)
        for slot, pixels in zip(batch, held.values(), strict=True):
            slot[: pixels.shape[0], : pixels.shape[1]] = pixels
        return np.array(list(held)), torch.from_numpy(batch)

    for number, pixels in enumerate(tiles):
        shape = (math.ceil(pixels.shape[0] / 32) * 32, math.ceil(pixels.shape[1] / 32) * 32)
        waiting.setdefault(shape, {})[number] = np.ascontiguousarray(pixels)
        if (len(waiting[shape]) + 1) * shape[0] * shape[1] > pixels_per_batch:
            yield release(shape)
    yield from map(release, list(waiting))


class Predictor:
    def __init__(self, model: Detector, settings: Inference, device: torch.device) -> None:
        self.model = model.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self.settings, self.device = settings, device
        self.capped: set[int] = set()

    def _above_floor(self, candidates: Candidates, numbers: Ints, done: Tensor) -> Found:
        corners, scores, labels, _ = candidates
        if not (scores.isfinite().all() & corners.isfinite().all()):
            raise ObbstackError("the network's output is not finite: its training diverged")
        image, place = ((scores >= self.settings.score_floor) & done[:, None]).nonzero().T
        label, score, box = (x[image, place].cpu().numpy() for x in (labels, scores, corners))
        return Found(numbers[image.cpu().numpy()], label, score.astype(float), box.astype(float))

    def _candidates(self, images: Tensor, numbers: Ints, limit: int) -> Found:
        """Look again, at four times as many places, wherever the limit cut something off."""
        with torch.inference_mode(), mixed_precision(self.device):
            candidates = self.model.detect(images, limit, self.settings.score_floor)
        crowded = candidates.crowded.nonzero()[:, 0].tolist()
        if limit >= min(self.settings.max_detections or MOST_PLACES, MOST_PLACES):
            self.capped.update(numbers[crowded].tolist())
            return self._above_floor(candidates, numbers, torch.ones_like(candidates.crowded))
        limit = min(4 * limit, MOST_PLACES)
        again = [self._candidates(images[k : k + 1], numbers[k : k + 1], limit) for k in crowded]
        return join([self._above_floor(candidates, numbers, ~candidates.crowded), *again])

    def _view(self, images: Tensor, numbers: Ints, view: tuple[int, int, int]) -> Found:
        transposed, *mirrored = view
        shown = images.flip([3 - axis for axis in (0, 1) if mirrored[axis]])
        found = self._candidates(shown.mT if transposed else shown, numbers, self.model.limit)
        corners = found.corners[..., ::-1] if transposed else found.corners
        size = np.array([images.shape[3], images.shape[2]])
        corners = np.ascontiguousarray(np.where(mirrored, size - corners, corners))
        untangle(corners)
        found = found._replace(corners=corners).take(np.flatnonzero(areas(corners) > 0))
        leader, _ = leaders(found.corners, found.score, found.group, self.settings.nms_iou)
        kept, cluster = number_clusters(leader)
        if not self.settings.box_voting:
            return found.take(kept)
        return found.take(kept)._replace(corners=_averaged(found, found.score, cluster, len(kept)))

    def _fuse_views(self, views: list[Found]) -> Found:
        """Average boxes and scores over the views; a view that saw nothing counts as zero."""
        pooled = join(views)
        view = np.repeat(np.arange(len(views)), [len(found.score) for found in views])
        leader, _ = leaders(pooled.corners, pooled.score, pooled.group, VIEW_IOU, view)
        kept, cluster = number_clusters(leader)
        score = np.bincount(cluster, pooled.score, len(kept)) / len(views)
        corners = _averaged(pooled, pooled.score, cluster, len(kept))
        fused = pooled.take(kept)._replace(score=score, corners=corners)
        return fused.take(np.flatnonzero(score >= self.settings.score_floor))

    def batch(self, pixels: Tensor, numbers: Ints) -> Found:
        """Detect in ``(B, H, W, 3)`` uint8 tiles; return rows by tile, then by falling score."""
        images = pixels.to(self.device).permute(0, 3, 1, 2).float()
        views = [self._view(images, numbers, view) for view in VIEWS[: self.settings.views]]
        found = views[0] if len(views) == 1 else self._fuse_views(views)
        found = found.take(np.lexsort((-found.score, found.tile)))
        if cap := self.settings.max_detections:
            rank = np.arange(len(found.tile)) - np.searchsorted(found.tile, found.tile)
            self.capped.update(found.tile[rank == cap].tolist())
            found = found.take(np.flatnonzero(rank < cap))
        return found

    def __call__(self, tiles: Iterable[NDArray[np.uint8]]) -> Found:
        """Detect in a stream of tiles, which are numbered as they come."""
        # On a CPU, larger batches only fall out of the cache.
        batches = _batches(tiles, 1 << (23 if self.device.type == "cuda" else 19))
        self.capped.clear()
        found = join(self.batch(pixels, numbers) for numbers, pixels in batches)
        if self.capped:
            log.warning(
                "%d tiles reached the cap on detections and may hold more", len(self.capped)
            )
        return found.take(np.argsort(found.tile, kind="stable"))
