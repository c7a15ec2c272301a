"""Running a trained detector over tiles, in batches and in several views."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from obbstack.arrays import Ints
from obbstack.detectors.base import Candidates, Detector
from obbstack.detectors.folding import folded
from obbstack.errors import ObbstackError
from obbstack.progress import log
from obbstack.settings import Inference
from obbstack.training.acceleration import Replay, can_replay, compiled, worth_compiling
from obbstack.training.devices import mixed_precision, working_type
from obbstack.training.found import Found, fuse_views, join, suppressed, with_long_objects

MOST_PLACES = 1 << 14  # examined in one tile; several times the most crowded tile of DOTA
GPU_BATCH_PIXELS = 1 << 23
CPU_BATCH_PIXELS = 1 << 19  # larger batches only fall out of the cache
BATCHES_TO_REPLAY = 32  # recording a CUDA graph costs about as much as it saves in so many
# (transposed, mirrored in x, mirrored in y); each prefix of 2, 4 or 8 is a group of symmetries.
VIEWS = ((0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1), (1, 0, 0), (1, 1, 1))
View = tuple[int, int, int]
Shape = tuple[int, int]


def _padded(rows: int, columns: int) -> Shape:
    return math.ceil(rows / 32) * 32, math.ceil(columns / 32) * 32


def _shown(pixels: Tensor, view: View) -> Tensor:
    transposed, *mirrored = view
    if axes := [2 - axis for axis in (0, 1) if mirrored[axis]]:
        pixels = pixels.flip(axes)
    return pixels.transpose(1, 2).contiguous() if transposed else pixels


def _turned_back(found: Found, view: View, shape: torch.Size) -> Found:
    transposed, *mirrored = view
    corners = found.corners[..., ::-1] if transposed else found.corners
    return found._replace(corners=np.where(mirrored, [shape[2], shape[1]] - corners, corners))


def _halved(pixels: Tensor) -> Tensor:
    small = F.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 2).round_().byte().permute(0, 2, 3, 1)
    return F.pad(small, (0, 0, 0, -small.shape[2] % 32, 0, -small.shape[1] % 32))


class _Started(NamedTuple):
    """A batch that the device may still be working on."""

    numbers: Ints
    pixels: Tensor
    views: list[Candidates]  # on the host, and whole once `done`
    done: torch.cuda.Event | None


class Predictor:
    def __init__(self, model: Detector, settings: Inference, device: torch.device) -> None:
        # A user's own model may leave mixed precision anywhere, so its weights stay float32.
        self.model = folded(model, working_type(device) if model.static else torch.float32)
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.settings, self.device, self.on_gpu = settings, device, device.type == "cuda"
        self.pixels_per_batch = GPU_BATCH_PIXELS if self.on_gpu else CPU_BATCH_PIXELS
        self.uploads = torch.cuda.Stream(device) if self.on_gpu else None
        self.capped: set[int] = set()
        self.unreported_caps = 0
        self.fast: dict[tuple[int, ...], Callable[[Tensor], Candidates]] = {}

    def batch_size(self, shape: Shape) -> int:
        return max(1, self.pixels_per_batch // math.prod(shape))

    def expect(self, shapes: Iterable[Shape]) -> None:
        """Speed up the commonest of the tile shapes to come, as far as their number repays."""
        for shape, count in Counter(_padded(*shape) for shape in shapes).most_common(1):
            batch, looks = self.batch_size(shape), count * self.settings.views
            if (batch, *shape) in self.fast or looks < BATCHES_TO_REPLAY * batch:
                return
            if can_replay(self.model, self.device):
                pixels = looks * math.prod(shape)
                long = worth_compiling(self.model, self.device, "inference", pixels)
                replay = Replay(compiled(self.look) if long else self.look, self.device)
                self.fast = {(batch, *shape): replay, (batch, *shape[::-1]): replay}

    def look(self, pixels: Tensor, limit: int | None = None) -> Candidates:
        """Run the network on ``(B, H, W, 3)`` uint8 tiles."""
        images = pixels.permute(0, 3, 1, 2).float()
        return self.model.detect(images, limit or self.model.limit, self.settings.score_floor)

    def _batches(self, tiles: Iterable[NDArray[np.uint8]]) -> Iterator[tuple[Ints, Tensor]]:
        """Batch tiles of one padded shape, so that no tile's result depends on its neighbours."""
        waiting: dict[Shape, dict[int, NDArray[np.uint8]]] = {}

        def release(shape: Shape) -> tuple[Ints, Tensor]:
            held = waiting.pop(shape)
            batch = torch.empty(len(held), *shape, 3, dtype=torch.uint8, pin_memory=self.on_gpu)
            for slot, pixels in zip(batch.numpy(), held.values(), strict=True):
                rows, columns, _ = pixels.shape
                slot[:rows, :columns], slot[rows:], slot[:rows, columns:] = pixels, 0, 0
            return np.array(list(held)), batch

        for number, pixels in enumerate(tiles):
            shape = _padded(*pixels.shape[:2])
            waiting.setdefault(shape, {})[number] = pixels
            if len(waiting[shape]) == self.batch_size(shape):
                yield release(shape)
        yield from map(release, list(waiting))

    def _upload(self, batch: Tensor) -> Tensor:
        """Copy on a stream of its own, while the GPU still works on the batch before."""
        if self.uploads is None:
            return batch.to(self.device)
        with torch.cuda.stream(self.uploads):
            pixels = batch.to(self.device, non_blocking=True)
        working = torch.cuda.current_stream(self.device)
        working.wait_stream(self.uploads)
        pixels.record_stream(working)  # or a later upload could overwrite it too soon
        return pixels

    def _start(self, numbers: Ints, pixels: Tensor) -> _Started:
        views = []
        for view in VIEWS[: self.settings.views]:
            shown = _shown(pixels, view)
            candidates = self.fast.get(shown.shape[:3], self.look)(shown)
            views.append(Candidates(*(x.to("cpu", non_blocking=True) for x in candidates)))
        done = torch.cuda.current_stream(self.device).record_event() if self.on_gpu else None
        return _Started(numbers, pixels, views, done)

    def _above_floor(
        self, candidates: Candidates, numbers: Ints, pixels: Tensor, view: View, limit: int
    ) -> Found:
        """Look again, at four times as many places, wherever the limit cut something off."""
        corners, scores = (x.float().cpu().numpy() for x in candidates[:2])
        labels, crowded = (x.cpu().numpy() for x in candidates[2:])
        if limit >= min(self.settings.max_detections or MOST_PLACES, MOST_PLACES):
            self.capped.update(numbers[crowded].tolist())
            crowded = np.zeros_like(crowded)
        kept = np.nonzero((scores >= self.settings.score_floor) & ~crowded[:, None])
        found = Found(
            numbers[kept[0]], labels[kept], scores[kept].astype(float), corners[kept].astype(float)
        )
        if not (np.isfinite(scores).all() and np.isfinite(found.corners).all()):
            raise ObbstackError("the network's output is not finite: its training diverged")
        parts, limit = [found], min(4 * limit, MOST_PLACES)
        waiting, at_once = np.flatnonzero(crowded), max(1, len(crowded) // 4)
        for some in (waiting[k : k + at_once] for k in range(0, len(waiting), at_once)):
            tiles = pixels[some.tolist()]
            again = self.look(_shown(tiles, view), limit)
            parts.append(self._above_floor(again, numbers[some], tiles, view, limit))
        return join(parts)

    def _fused(self, started: _Started) -> Found:
        numbers, pixels, candidates, done = started
        if done is not None:
            done.synchronize()
        views = []
        for view, each in zip(VIEWS, candidates, strict=False):
            found = self._above_floor(each, numbers, pixels, view, self.model.limit)
            views.append(suppressed(_turned_back(found, view, pixels.shape), self.settings))
        return fuse_views(views, self.settings.score_floor)

    def _finish(self, whole: _Started, half: _Started | None = None) -> Found:
        found = self._fused(whole)
        if half is not None and (least := self.settings.halve_from):
            found = with_long_objects(found, self._fused(half), least, self.settings.nms_iou)
        found = found.take(np.lexsort((-found.score, found.tile)))
        if cap := self.settings.max_detections:
            rank = np.arange(len(found.tile)) - np.searchsorted(found.tile, found.tile)
            self.capped.update(found.tile[rank == cap].tolist())
            found = found.take(np.flatnonzero(rank < cap))
        return found

    def _stream(self, tiles: Iterable[NDArray[np.uint8]]) -> Iterator[Found]:
        started = deque[list[_Started]]()
        for numbers, batch in self._batches(tiles):
            pixels = self._upload(batch)
            sizes = [pixels, _halved(pixels)] if self.settings.halve_from else [pixels]
            started.append([self._start(numbers, each) for each in sizes])
            if len(started) > 2 * self.on_gpu:  # the host's share is done while the device works on
                yield self._finish(*started.popleft())
        yield from starmap(self._finish, started)

    def find(self, tiles: Iterable[NDArray[np.uint8]]) -> Found:
        """Detect in a stream of tiles, numbered as they come. Rows go by tile, then falling score."""
        self.capped.clear()
        with torch.inference_mode(), mixed_precision(self.device):
            found = join(self._stream(tiles))
        self.unreported_caps += len(self.capped)
        return found.take(np.argsort(found.tile, kind="stable"))

    def warn_of_caps(self) -> None:
        if count := self.unreported_caps:
            log.warning("%d tiles reached the cap on detections and may hold more", count)
        self.unreported_caps = 0

    def __call__(self, tiles: Iterable[NDArray[np.uint8]]) -> Found:
        """`find`, for a job that is all in one call."""
        found = self.find(tiles)
        self.warn_of_caps()
        return found
