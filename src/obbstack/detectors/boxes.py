"""Rectangles ``(..., 5)`` as tensors. Every function broadcasts and has no branches."""

import math

import torch
from torch import Tensor

MAX_LOG_RATIO = 4.135  # a decoded side is at most 62.5 times its reference
TINY = 1e-6
SURE_IOU = 0.85  # where scores follow a box's fit, this one earns the full score


def wrap(angle: Tensor) -> Tensor:
    """Bring an angle into [-pi/2, pi/2)."""
    return torch.remainder(angle + math.pi / 2, math.pi) - math.pi / 2


def long_edge(boxes: Tensor) -> Tensor:
    """Describe the same rectangles with ``w >= h`` and a wrapped angle."""
    x, y, w, h, angle = boxes.unbind(-1)
    angle = wrap(torch.where(w < h, angle + math.pi / 2, angle))
    return torch.stack([x, y, torch.maximum(w, h), torch.minimum(w, h), angle], -1)


def align(boxes: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``w, h, turn`` of the description that is nearest to a reference direction."""
    w, h, turn = boxes[..., 2], boxes[..., 3], wrap(boxes[..., 4] - reference)
    swap = turn.abs() > math.pi / 4
    turn = torch.where(swap, turn - turn.sign() * (math.pi / 2), turn)
    return torch.where(swap, h, w), torch.where(swap, w, h), turn


def rotate(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angle.cos(), angle.sin()
    return x * cos - y * sin, x * sin + y * cos


def corner_offsets(w: Tensor, h: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and y ``(..., 4)`` of the corners about the centre, clockwise on screen."""
    along, across = torch.stack([-w, w, w, -w], -1) / 2, torch.stack([-h, -h, h, h], -1) / 2
    return rotate(along, across, angle[..., None])


def to_corners(boxes: Tensor) -> Tensor:
    return boxes[..., None, :2] + torch.stack(corner_offsets(*boxes[..., 2:].unbind(-1)), -1)


def envelope(boxes: Tensor) -> Tensor:
    """Return ``cx, cy, W, H`` of the enclosing upright boxes."""
    x, y, w, h, angle = boxes.unbind(-1)
    cos, sin = angle.cos().abs(), angle.sin().abs()
    return torch.stack([x, y, w * cos + h * sin, w * sin + h * cos], -1)


def _iou(shared: Tensor, first: Tensor, second: Tensor) -> Tensor:
    union = first[..., 2] * first[..., 3] + second[..., 2] * second[..., 3] - shared
    return shared / union.clamp(min=TINY)


def upright_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU of upright ``cx, cy, W, H`` boxes."""

    def shared(axis: int) -> Tensor:
        a, b = first[..., axis + 2] / 2, second[..., axis + 2] / 2
        high = torch.minimum(first[..., axis] + a, second[..., axis] + b)
        return (high - torch.maximum(first[..., axis] - a, second[..., axis] - b)).clamp(min=0)

    return _iou(shared(0) * shared(1), first, second)


def intersection(first: Tensor, second: Tensor) -> Tensor:
    """Exact, differentiable shared area.

    In the first box's frame, where it is |x| <= a and |y| <= b, the area is the integral of
    clamp(x) d clamp(y) around the second box, and each edge's part has a closed form.
    """
    a, b = first[..., 2:3] / 2, first[..., 3:4] / 2
    shift = second[..., :2] - first[..., :2]
    cx, cy = rotate(shift[..., 0], shift[..., 1], -first[..., 4])
    x, y = corner_offsets(second[..., 2], second[..., 3], second[..., 4] - first[..., 4])
    dx, dy = x.roll(-1, -1) - x, y.roll(-1, -1) - y
    x, y = x + cx[..., None], y + cy[..., None]
    start = y.clamp(-b, b)
    end = start.roll(-1, -1)
    dy = torch.where(dy.abs() < TINY, 1.0, dy)
    x_start = x + dx * ((start - y) / dy).clamp(0, 1)
    x_end = x + dx * ((end - y) / dy).clamp(0, 1)
    low, high = torch.minimum(x_start, x_end), torch.maximum(x_start, x_end)
    p, q = low.clamp(-a, a), high.clamp(-a, a)
    outside = (high - torch.maximum(low, a)).relu() - (torch.minimum(high, -a) - low).relu()
    mean_x = (p + q + (q - p) * outside / (high - low).clamp(min=TINY)) / 2
    return ((end - start) * mean_x).sum(-1).clamp(min=0)


def rotated_iou(first: Tensor, second: Tensor) -> Tensor:
    return _iou(intersection(first, second), first, second)


def encode_offsets(boxes: Tensor, references: Tensor) -> Tensor:
    """Express boxes in their references' own frames: shift, log size ratios and turn."""
    x, y, ref_w, ref_h, angle = references.unbind(-1)
    w, h, turn = align(boxes, angle)
    along, across = rotate(boxes[..., 0] - x, boxes[..., 1] - y, -angle)
    return torch.stack(
        [along / ref_w, across / ref_h, (w / ref_w).log(), (h / ref_h).log(), turn], -1
    )


def decode_offsets(offsets: Tensor, references: Tensor) -> Tensor:
    x, y, w, h, angle = references.unbind(-1)
    dx, dy = rotate(offsets[..., 0] * w, offsets[..., 1] * h, angle)
    grow_w, grow_h = offsets[..., 2:4].clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp().unbind(-1)
    return long_edge(
        torch.stack([x + dx, y + dy, w * grow_w, h * grow_h, angle + offsets[..., 4]], -1)
    )
