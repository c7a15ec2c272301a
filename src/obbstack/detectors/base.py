"""What the training loop and batched inference ask of a detector."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Targets(NamedTuple):
    """A batch's labels, padded to one length. Padding rows are harmless boxes, not ``valid``."""

    boxes: Tensor  # (B, N, 5) float32 rectangles in input pixels
    labels: Tensor  # (B, N) int64
    valid: Tensor  # (B, N) bool


class Candidates(NamedTuple):
    """A batch's detections before any score floor or NMS."""

    corners: Tensor  # (B, L, 4, 2) float32 input pixels
    scores: Tensor  # (B, L)
    labels: Tensor  # (B, L)
    crowded: Tensor  # (B,) the limit cut off something that could have been a detection


class Detector(nn.Module, ABC):
    """Images are ``(B, 3, H, W)`` RGB floats from 0 to 255, with sides a multiple of 32."""

    limit: int  # how many places in a tile are examined at first
    static = False  # promises that no shape or branch depends on values, so a GPU may record it

    @abstractmethod
    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the named float32 losses, whose sum is minimised."""

    @abstractmethod
    def detect(self, images: Tensor, limit: int, floor: float) -> Candidates:
        """Examine the ``limit`` likeliest places. Scores under ``floor`` will be dropped."""

    def take_published(self, state: dict[str, Tensor], source: str) -> bool:
        """Load weights that are in the model's authors' own form. Return whether these are."""
        return False

    def expand(self) -> None:
        """Become ordinary layers, in a copy that will never learn again."""
        return

    def class_rows(self) -> dict[str, int]:
        """Name the weights whose first axis runs over the classes, with the rows that each has."""
        return {
            f"{name}.{kind}": layer.rows_per_class
            for name, layer in self.named_modules()
            if hasattr(layer, "rows_per_class")
            for kind in ("weight", "bias")
        }


def per_class(layer: nn.Module, rows: int = 1) -> None:
    """Mark an output layer, so that weights can be carried over to other classes."""
    layer.rows_per_class = rows  # type: ignore[assignment]


def pick(values: Tensor, index: Tensor) -> Tensor:
    """Select rows ``(B, S)`` from each image's ``(B, N, ...)`` values."""
    trailing = values.shape[2:]
    index = index.view(*index.shape, *[1] * len(trailing)).expand(*index.shape, *trailing)
    return values.gather(1, index)


def chunk_size(cost: int, budget: int = 1 << 24) -> int:
    """How many items of ``cost`` elements each to handle at once, so that memory stays bounded."""
    # Compiled code does not store most intermediate results.
    return max(1, budget * (16 if torch.compiler.is_compiling() else 1) // cost)


def label_chunks(targets: Targets, cost_per_label: int, budget: int = 1 << 24) -> list[slice]:
    """Split the labels so that no tensor has over ``budget`` elements, however crowded a tile."""
    batch, count = targets.valid.shape
    step = chunk_size(batch * cost_per_label, budget)
    return [slice(start, start + step) for start in range(0, count, step)]


def quality_focal(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy against soft targets, fading where the prediction is already near."""
    return (
        F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        * (target - logits.sigmoid()) ** 2
    )
