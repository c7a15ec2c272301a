"""The region proposal network: upright, or oriented through midpoint offsets."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.detectors.assignment import match, sample
from obbstack.detectors.base import Targets, pick
from obbstack.detectors.boxes import (
    MAX_LOG_RATIO,
    corner_offsets,
    envelope,
    long_edge,
    upright_iou,
)
from obbstack.detectors.pyramid import Cells, Head, initialise
from obbstack.detectors.suppression import survives_nms
from obbstack.settings import RCNNNetwork

ASPECTS = (0.5, 1.0, 2.0)


def make_anchors(maps: list[Tensor], scale: float) -> Tensor:
    """Return upright ``cx, cy, W, H`` anchors in the order of the flattened head outputs."""
    anchors = []
    for level, features in enumerate(maps):
        stride = 4 * 2**level
        rows, columns = (
            torch.arange(0.0, side * stride, stride, device=features.device)
            for side in features.shape[2:]
        )
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        side = torch.full_like(x, scale * stride)
        shapes = [
            torch.stack([x, y, side / math.sqrt(k), side * math.sqrt(k)], -1) for k in ASPECTS
        ]
        anchors.append(torch.stack(shapes, 2).flatten(0, 2))
    return torch.cat(anchors)


def encode_midpoints(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Describe a box by its envelope, and where its top and right corners lie along it."""
    outer = envelope(boxes)
    x, y = corner_offsets(*boxes[..., 2:].unbind(-1))
    top, corner = torch.where(y < y.amin(-1, keepdim=True) + 0.1, x, -torch.inf).max(-1)
    # The next corner clockwise. Chosen on its own it could be the same one, near upright.
    right = y.roll(-1, -1).gather(-1, corner[..., None])[..., 0]
    shift = (outer[..., :2] - anchors[..., :2]) / anchors[..., 2:]
    slide = 2 * torch.stack([top, right], -1) / outer[..., 2:]
    return torch.cat([shift, (outer[..., 2:] / anchors[..., 2:]).log(), slide], -1)


def decode_midpoints(offsets: Tensor, anchors: Tensor) -> Tensor:
    """Return rectangles. Without the two midpoint offsets they are upright."""
    centre = anchors[..., :2] + offsets[..., :2] * anchors[..., 2:]
    size = anchors[..., 2:] * offsets[..., 2:4].clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    if offsets.shape[-1] == 4:
        return F.pad(torch.cat([centre, size], -1), (0, 1))
    (w, h), (top, right) = (size / 2).unbind(-1), offsets[..., 4:].clamp(-1, 1).unbind(-1)
    # The two half-diagonals of a parallelogram, made equally long, span a rectangle.
    first, second = torch.atan2(-h, top * w), torch.atan2(right * h, w)
    diagonal = 2 * torch.maximum(torch.hypot(top * w, h), torch.hypot(w, right * h))
    half = (second - first) / 2
    sides = (diagonal[..., None] * torch.stack([half.cos(), half.sin()], -1).abs()).clamp(min=0.01)
    return long_edge(torch.cat([centre, sides, (first + half)[..., None]], -1))


def _clipped(boxes: Tensor, height: int, width: int) -> Tensor:
    """Cut upright rectangles to the image."""
    ends = torch.stack([boxes[..., :2] - boxes[..., 2:4] / 2, boxes[..., :2] + boxes[..., 2:4] / 2])
    low, high = torch.stack([ends[..., 0].clamp(0, width), ends[..., 1].clamp(0, height)], -1)
    return F.pad(torch.cat([(low + high) / 2, (high - low).clamp(min=0.01)], -1), (0, 1))


class ProposalNetwork(nn.Module):
    def __init__(self, network: RCNNNetwork, oriented: bool) -> None:
        super().__init__()
        self.network, self.oriented = network, oriented
        self.outputs = 7 if oriented else 5  # an anchor's logit and its offsets
        self.head = Head(network.width, network.width, len(ASPECTS) * self.outputs)
        for layer in self.head.children():
            initialise(layer, 0.01)

    @torch.no_grad()
    def propose(self, maps: list[Tensor], anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return up to ``count`` rectangles an image and their logits, -inf for empty slots.

        Each level offers ``count`` boxes too.
        """
        offers: list[Tensor] = []
        rows, start = [], 0
        for features in maps:
            output = self.head(features).permute(0, 2, 3, 1)
            output = output.reshape(len(features), -1, self.outputs)
            index = output[..., 0].topk(min(count, output.shape[1])).indices
            # Padded with empty slots, so that all levels are decoded and suppressed together.
            spare = (offers[0].shape[1] if offers else index.shape[1]) - index.shape[1]
            offers.append(F.pad(pick(output, index), (0, 0, 0, spare), value=-torch.inf))
            rows.append(F.pad(index + start, (0, spare)))
            start += output.shape[1]
        offered = torch.cat(offers, 1)
        found = decode_midpoints(offered[..., 1:].clamp(min=-1e3), anchors[torch.cat(rows, 1)])
        if not self.oriented:
            found = _clipped(found, 4 * maps[0].shape[2], 4 * maps[0].shape[3])
        levels = envelope(found).view(-1, offers[0].shape[1], 4)
        alive = survives_nms(levels, 0.8 if self.oriented else 0.7).view(len(found), -1)
        logits = torch.where(alive, offered[..., 0], -torch.inf)
        logit, index = logits.topk(min(count, start))
        return pick(found, index), logit

    def losses(
        self, cells: Cells, anchors: Tensor, targets: Targets, size: torch.Size
    ) -> dict[str, Tensor]:
        """Evaluate the head, with gradients, at the sampled anchors alone."""
        network, scored = self.network, anchors
        usable = torch.ones_like(anchors[:, 0], dtype=torch.bool)
        if not network.border_anchors:
            low, high = anchors[:, :2] - anchors[:, 2:] / 2, anchors[:, :2] + anchors[:, 2:] / 2
            usable = (low >= 0).all(1) & (high[:, 0] < size[1]) & (high[:, 1] < size[0])
            scored = anchors * usable[:, None]
        outer = targets._replace(boxes=envelope(targets.boxes))
        found = match(scored[None], outer, upright_iou, network.anchor_claim_iou)
        positive = (found.iou >= network.anchor_iou) | found.claimed
        negative = usable & (found.iou < 0.3) & ~positive
        count = network.anchor_samples
        index, positive, used = sample(positive, negative, count, count // 2)
        output = self.head.at(*cells.patches(index // len(ASPECTS), self.head.radius))
        output = pick(output.view(-1, len(ASPECTS), self.outputs), index.view(-1, 1) % len(ASPECTS))
        output = output.view(*index.shape, self.outputs)
        wanted = encode_midpoints(pick(targets.boxes, pick(found.label, index)), anchors[index])
        wanted = wanted[..., : self.outputs - 1]
        error = F.smooth_l1_loss(output[..., 1:], wanted, reduction="none", beta=1 / 9)
        share = used / used.sum().clamp(min=1)
        return {
            "objectness": F.binary_cross_entropy_with_logits(
                output[..., 0], positive.float(), share, reduction="sum"
            ),
            "proposal": (error.sum(-1) * positive * share).sum(),
        }
