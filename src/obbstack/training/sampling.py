"""Drawing training batches on the host. A batch depends only on the seed and its step."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from obbstack.detectors.base import Targets
from obbstack.detectors.boxes import envelope, intersection
from obbstack.errors import InputError
from obbstack.settings import Recipe

MIN_VISIBLE = 0.6  # an object that a sample shows less of is background
MIN_IN_CROP = 0.4  # the same in a crop, which a long object may never fit
ON_OBJECT = 0.8  # the share of crops that are placed on an object
MOST_PADDING = 256  # beyond so many rows, padding costs more than a shape of its own
PADDING_BOX = (8.0, 8.0, 8.0, 8.0, 0.0)


class Tiles(Protocol):
    """Training tiles, as `TileStore` gives them."""

    tile: int
    classes: tuple[str, ...]
    all_objects: NDArray[np.float32]
    first_object: NDArray[np.int32]

    def objects(self, tile: int) -> NDArray[np.float32]: ...
    def pixels(self, tile: int) -> NDArray[np.uint8]: ...


class JoinedTiles:
    """Two sets of tiles as one."""

    def __init__(self, first: Tiles, second: Tiles) -> None:
        self.parts, self.tile, self.split = (first, second), first.tile, len(first.first_object) - 1
        self.classes = tuple(sorted({*first.classes, *second.classes}))
        self.all_objects = np.concatenate([first.all_objects, second.all_objects])
        numbers = [
            np.searchsorted(self.classes, part.classes)[part.all_objects[:, 5].astype(int)]
            for part in self.parts
        ]
        self.all_objects[:, 5] = np.concatenate(numbers)
        self.first_object = np.r_[
            first.first_object[:-1], second.first_object + len(first.all_objects)
        ]

    def objects(self, tile: int) -> NDArray[np.float32]:
        return self.all_objects[self.first_object[tile] : self.first_object[tile + 1]]

    def pixels(self, tile: int) -> NDArray[np.uint8]:
        return (
            self.parts[0].pixels(tile)
            if tile < self.split
            else self.parts[1].pixels(tile - self.split)
        )


class Batch(NamedTuple):
    """Pixels still to be warped, and the labels as they will lie afterwards."""

    pixels: Tensor  # (B, S, S, 3) uint8
    warp: Tensor  # (B, 2, 3) from sample to source, both spanning -1 to 1
    colour: Tensor  # (B, 3, 4) an affine map of RGB
    targets: Targets

    def tensors(self) -> tuple[Tensor, ...]:
        return self.pixels, self.warp, self.colour, *self.targets

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Batch":
        pixels, warp, colour, *targets = tensors
        return cls(pixels, warp, colour, Targets(*targets))


def upright_classes(objects: NDArray[np.float32], classes: int) -> NDArray[np.bool_]:
    """Find classes labelled as upright squares whatever their heading, such as storage tanks."""
    square = (np.abs(np.sin(2 * objects[:, 4])) < 0.05) & (objects[:, 2] < 1.3 * objects[:, 3])
    label = objects[:, 5].astype(int)
    return np.bincount(label, square, classes) > 0.7 * np.bincount(label, minlength=classes)


def colour_map(rng: np.random.Generator, strength: str) -> NDArray[np.float64]:
    gain, shift, channels = np.ones(3), 0.0, np.arange(3)
    if strength == "mild":
        gain = math.exp(rng.uniform(-0.35, 0.35)) * rng.uniform(0.95, 1.05, 3)
        shift = rng.uniform(-12, 12)
    elif strength == "strong":
        shifted, scaled, shuffled = rng.random(3) < 0.5
        shift = shifted * rng.uniform(-32, 32)
        gain = gain * (rng.uniform(0.5, 1.5) if scaled else 1)
        channels = rng.permutation(3) if shuffled else channels
    return np.column_stack([np.diag(gain), gain * shift])[channels]


def padded_length(count: int) -> int:
    return 1 << max(2, (count - 1).bit_length())


def pad_targets(objects: list[NDArray[np.float32]], least: int = 0) -> Targets:
    """Pad to a power of two, so that few shapes occur and no label is ever cut off."""
    length = padded_length(max(least, *map(len, objects)))
    rows = np.tile(np.array([*PADDING_BOX, 0], np.float32), (len(objects), length, 1))
    for image, held in enumerate(objects):
        rows[image, : len(held)] = held
    valid = np.arange(length) < np.array([len(held) for held in objects])[:, None]
    columns = rows[..., :5].copy(), rows[..., 5].astype(np.int64), valid
    return Targets(*map(torch.from_numpy, columns))


def usable_tiles(tiles: Tiles, empty_too: bool) -> NDArray[np.int64]:
    counts = np.diff(tiles.first_object)
    if not counts.any():
        raise InputError("no training tile holds an object; check the labels, tile and scales")
    return np.flatnonzero((counts > 0) | empty_too)


class Batches(Dataset[Batch]):
    """Item ``step * accumulate + part`` is that part of that step's batch.

    With ``one_shape``, nineteen parts in twenty have their labels padded to the same length.
    """

    def __init__(self, tiles: Tiles, recipe: Recipe, one_shape: bool = False) -> None:
        self.tiles, self.recipe = tiles, recipe
        counts = np.diff(tiles.first_object)
        self.usable = usable_tiles(tiles, recipe.empty_tiles)
        self.share = np.ones(len(self.usable))
        if recipe.crop:  # a crop shows only a part, so fuller tiles are drawn more often
            owner = np.repeat(np.arange(len(counts)), counts)
            lengths = np.bincount(owner, tiles.all_objects[:, 2], len(counts))
            self.share = np.sqrt(lengths + 10)[self.usable]
        self.steps_per_epoch = math.ceil(len(self.usable) / recipe.batch)
        self.side = math.ceil(min(recipe.crop or tiles.tile, tiles.tile) / 32) * 32
        self.source_side = min(tiles.tile, math.ceil(self.side * recipe.zoom * math.sqrt(2)) + 4)
        self.upright = upright_classes(tiles.all_objects, len(tiles.classes))
        usual = np.quantile(counts[self.usable], 0.95 ** (recipe.accumulate / recipe.batch))
        self.least_labels = padded_length(int(min(usual, MOST_PADDING)) if one_shape else 0)
        self._epoch, self._order = -1, self.usable

    def __len__(self) -> int:
        return self.steps_per_epoch * self.recipe.epochs * self.recipe.accumulate

    def order(self, epoch: int) -> NDArray[np.int64]:
        """Systematic sampling, in which equal shares give every tile exactly once."""
        if epoch != self._epoch:
            rng, count = np.random.default_rng([self.recipe.seed, 0, epoch]), len(self.usable)
            marks = (np.arange(count) + rng.random()) * self.share.mean()
            drawn = np.searchsorted(self.share.cumsum(), marks).clip(max=count - 1)
            self._epoch, self._order = epoch, rng.permutation(self.usable[drawn])
        return self._order

    def __getitem__(self, item: int) -> Batch:
        size = self.recipe.batch // self.recipe.accumulate
        epoch, first = divmod(item * size, self.steps_per_epoch * self.recipe.batch)
        order = self.order(epoch)
        pixels = np.zeros((size, self.source_side, self.source_side, 3), np.uint8)
        warps, colours, objects = [], [], []
        for slot, position in enumerate(range(first, first + size)):
            rng = np.random.default_rng([self.recipe.seed, 1, epoch, position])
            warp, held = self._draw(rng, order[position % len(order)], pixels[slot])
            warps.append(warp)
            objects.append(held)
            colours.append(colour_map(rng, self.recipe.colour))
        moves, tints = (torch.tensor(np.array(x, np.float32)) for x in (warps, colours))
        targets = pad_targets(self._visible(objects), self.least_labels)
        return Batch(torch.from_numpy(pixels), moves, tints, targets)

    def _visible(self, objects: list[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
        boxes, side = torch.from_numpy(np.concatenate(objects)[:, :5]), self.side
        shown = intersection(torch.tensor([side / 2, side / 2, side, side, 0]), boxes)
        shown, centred = shown / boxes[:, 2:4].prod(1), (boxes[:, :2] - side / 2).abs() < side / 2
        enough = centred.all(1) & (shown > (MIN_IN_CROP if self.recipe.crop else MIN_VISIBLE))
        keeps = enough.split(list(map(len, objects)))
        return [held[keep.numpy()] for held, keep in zip(objects, keeps, strict=True)]

    def _draw(
        self, rng: np.random.Generator, tile: int, source: NDArray[np.uint8]
    ) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
        """Fill ``source`` from a tile. Return the warp, and the objects of the warped sample."""
        recipe, side = self.recipe, self.side
        pixels, objects = self.tiles.pixels(tile), self.tiles.objects(tile).copy()
        size = np.array(pixels.shape[1::-1])
        zoom, mirror = recipe.zoom ** rng.uniform(-1, 1), rng.choice([-1, 1])
        angle = int(rng.integers(4)) * math.pi / 2
        if rng.random() < recipe.rotation and not self.upright[objects[:, 5].astype(int)].any():
            angle = rng.uniform(0, 2 * math.pi)
        cos, sin = math.cos(angle), math.sin(angle)
        forward = zoom * np.array([[cos * mirror, -sin], [sin * mirror, cos]])

        centre, half = size / 2, side / zoom / 2
        if recipe.crop:
            centre = rng.uniform(0, size)
            if len(objects) and rng.random() < ON_OBJECT:
                target = objects[rng.integers(len(objects))]
                play = max(0.9 * half - target[2] / 2, 0.2 * half)
                centre = target[:2] + rng.uniform(-play, play, 2)
            margin = np.minimum(0.8 * half, size / 2)
            centre = centre.clip(margin, size - margin)
        centre = centre.round()  # so that a plain flip or quarter turn does not blur
        corner = (centre - len(source) // 2).clip(0, np.maximum(size - len(source), 0)).astype(int)
        window = pixels[corner[1] :, corner[0] :][: len(source), : len(source)]
        source[: window.shape[0], : window.shape[1]] = window
        warp = np.column_stack([np.linalg.inv(forward) * side, 2 * (centre - corner)]) / len(source)
        warp[:, 2] -= 1

        if recipe.min_size:
            narrowest = envelope(torch.from_numpy(objects[:, :5]))[:, 2:].amin(1)
            objects = objects[narrowest.numpy() > recipe.min_size]
        objects[:, :2] = (objects[:, :2] - centre) @ forward.T + side / 2
        objects[:, 2:4] *= zoom
        objects[:, 4] = objects[:, 4] * mirror + angle
        return warp, objects
