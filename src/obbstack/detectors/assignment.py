"""Matching anchors and proposals with labels, and sampling them, at fixed shapes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from obbstack.detectors.base import Targets, label_chunks


class Match(NamedTuple):
    iou: Tensor  # (B, A) the best IoU with a label, 0 if there is none
    label: Tensor  # (B, A) that label's row, or the row of the label that claims the box
    claimed: Tensor  # (B, A) the box is some label's best


def match(
    boxes: Tensor,
    targets: Targets,
    overlap: Callable[[Tensor, Tensor], Tensor],
    claim_iou: float | None = None,
    budget: int = 1 << 24,
) -> Match:
    """Find the best label of each of ``(B or 1, A, ...)`` boxes.

    With ``claim_iou`` each label also claims the boxes that fit it best, if they reach that IoU.
    """
    best = targets.boxes.new_zeros(len(targets.boxes), boxes.shape[1])
    label = torch.zeros_like(best, dtype=torch.long)
    claim, claimant = best, label

    def better(iou: Tensor, start: int, value: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        highest, index = iou.max(1)
        return torch.maximum(value, highest), torch.where(highest > value, index + start, row)

    for part in label_chunks(targets, boxes.shape[1], budget):
        iou = overlap(targets.boxes[:, part, None], boxes[:, None]) * targets.valid[:, part, None]
        best, label = better(iou, part.start, best, label)
        if claim_iou is not None:
            # Anchors that hold a box whole tie in exact arithmetic; rounding must not split them.
            bar = (iou.amax(2, keepdim=True) - 1e-6).clamp(min=claim_iou)
            claim, claimant = better(iou * (iou >= bar), part.start, claim, claimant)
    return Match(best, torch.where(claim > 0, claimant, label), claim > 0)


def sample(
    positive: Tensor, negative: Tensor, count: int, most_positive: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Draw up to ``most_positive`` positives an image at random, and negatives up to ``count``.

    Returns the ``(B, count)`` indices, which of them are positive, and which are samples at all.
    """
    count = min(count, positive.shape[1])
    noise = torch.rand(positive.shape, device=positive.device)
    drawn, index = torch.where(positive, noise, -1.0).topk(min(most_positive, count))
    chosen = torch.zeros_like(positive).scatter(1, index, drawn >= 0)
    key, index = torch.where(chosen, 2.0, torch.where(negative, noise, -1.0)).topk(count)
    return index, key == 2, key >= 0
