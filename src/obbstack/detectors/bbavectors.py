"""BBAVectors (Yi et al., 2021): centres on a heatmap, and four vectors to the sides of each box.

All targets are in cells of the stride-4 map.
"""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.detectors.backbone import Backbone, ConvNorm
from obbstack.detectors.base import (
    Candidates,
    Detector,
    Targets,
    label_chunks,
    per_class,
    quality_focal,
)
from obbstack.detectors.boxes import SURE_IOU, TINY, envelope, rotate, rotated_iou, to_corners
from obbstack.detectors.pyramid import Cells, Head, doubled
from obbstack.detectors.rectified import conv_relu
from obbstack.settings import BBAVectorsNetwork

STRIDE = 4
BOX_CHANNELS = {"rh": 10, "r": 8, "wh_theta": 3}
UPRIGHT_IOU = 0.95  # a box that fills this share of its envelope counts as upright


def first_quadrant(boxes: Tensor) -> Tensor:
    """Describe the same rectangles with an angle in (-pi/2, 0]."""
    x, y, w, h, angle = boxes.unbind(-1)
    # The margin keeps an upright box upright when float32 rounds its quarter turns up.
    quarters = torch.ceil(angle / (math.pi / 2) - 1e-5)
    swap = quarters % 2 == 1
    w, h = torch.where(swap, h, w), torch.where(swap, w, h)
    return torch.stack([x, y, w, h, angle - quarters * (math.pi / 2)], -1)


def encode_shape(boxes: Tensor, variant: str) -> Tensor:
    """Return the box head's target: the vectors t, r, b, l and then W, H, or sides and angle."""
    boxes = first_quadrant(boxes)
    if variant == "wh_theta":
        return boxes[..., 2:]
    w, h, angle = boxes[..., 2:3], boxes[..., 3:4], boxes[..., 4:5]
    top = h / 2 * torch.cat([angle.sin(), -angle.cos()], -1)
    right = w / 2 * torch.cat([angle.cos(), angle.sin()], -1)
    shape = torch.cat([top, right, -top, -right, envelope(boxes)[..., 2:]], -1)
    return shape[..., : BOX_CHANNELS[variant]]


def fit_rectangle(centre: Tensor, shape: Tensor) -> Tensor:
    """Return the rectangle with the second moments of the predicted parallelogram.

    Near upright the vectors swap roles, and an unsure network blends both readings into a diamond.
    The blend has the true moments but for a factor, which the predicted W and H restore.
    """
    if shape.shape[-1] == BOX_CHANNELS["wh_theta"]:
        return torch.cat([centre, shape[..., :2].abs() + TINY, shape[..., 2:]], -1)
    tx, ty, rx, ry = ((shape[..., :4] - shape[..., 4:8]) / 2).unbind(-1)
    total = tx**2 + ty**2 + rx**2 + ry**2 + TINY

    def square(x: Tensor, y: Tensor) -> Tensor:  # of a complex number: doubles its angle
        return torch.stack([x**2 - y**2, 2 * x * y])

    right, top = square(rx, ry) / total, square(tx, ty) / total
    stretch = right + top
    # A square's moments have no direction, so the vectors' own breaks the tie.
    x, y = square(*stretch) + 0.1 * square(*(right - top))
    angle = torch.atan2(y, x + TINY) / 4
    along = rotate(stretch[0], stretch[1], -2 * angle)[0]
    sides = (2 * total[..., None] * torch.stack([1 + along, 1 - along], -1).clamp(min=1e-4)).sqrt()
    boxes = torch.cat([centre, sides, angle[..., None]], -1)
    if shape.shape[-1] == BOX_CHANNELS["r"]:
        return boxes
    factor = shape[..., 8:].abs().sum(-1, keepdim=True) / envelope(boxes)[..., 2:].sum(
        -1, keepdim=True
    )
    return torch.cat([centre, sides * factor, angle[..., None]], -1)


def decode_shape(centre: Tensor, shape: Tensor, rotated: Tensor | None, rectangles: bool) -> Tensor:
    """Return corners. Where ``rotated`` is false the box is the upright W by H one."""
    if rectangles or shape.shape[-1] == BOX_CHANNELS["wh_theta"]:
        corners = to_corners(fit_rectangle(centre, shape))
    else:
        top, right, bottom, left = shape[..., :8].unflatten(-1, (4, 2)).unbind(-2)
        offsets = torch.stack([top + left, top + right, bottom + right, bottom + left], -2)
        corners = centre[..., None, :] + offsets
    if rotated is None:
        return corners
    upright = to_corners(F.pad(torch.cat([centre, shape[..., 8:]], -1), (0, 1)))
    return torch.where(rotated[..., None, None], corners, upright)


def peak_radius(boxes: Tensor) -> Tensor:
    """CornerNet's radius at overlap 0.7 as it is commonly coded, which the recipe was tuned to."""
    w, h = boxes[..., 2].ceil(), boxes[..., 3].ceil()
    return ((0.49 * (w + h) ** 2 + 0.84 * w * h).sqrt() - 0.7 * (w + h)).floor()


def draw_heatmap(targets: Targets, shape: torch.Size) -> Tensor:
    """Draw a Gaussian that peaks at exactly 1 on each centre cell; ``targets`` are in cells."""
    heat = targets.boxes.new_zeros(shape)
    radius = peak_radius(targets.boxes)[..., None]

    def profile(axis: int, length: int) -> Tensor:
        centre = targets.boxes[..., axis, None].floor().clamp(0, length - 1)
        distance = torch.arange(length, device=heat.device) - centre
        bell = torch.exp(-0.5 * (distance * 6 / (2 * radius + 1)) ** 2)
        return bell * (distance.abs() <= radius) * targets.valid[..., None]

    across, down = profile(0, shape[3]), profile(1, shape[2])
    for part in label_chunks(targets, shape[2] * shape[3]):
        bells = down[:, part, :, None] * across[:, part, None, :]
        channel = targets.labels[:, part, None, None].expand_as(bells)
        heat = heat.scatter_reduce(1, channel, bells, "amax")
    return heat


def focal_loss(logits: Tensor, heat: Tensor) -> Tensor:
    peak, p = heat == 1, logits.sigmoid()
    hit = (1 - p) ** 2 * F.logsigmoid(logits)
    miss = (1 - heat) ** 4 * p**2 * F.logsigmoid(-logits)
    return -torch.where(peak, hit, miss).sum() / peak.sum().clamp(min=1)


def soft_heatmap_loss(logits: Tensor, targets: Targets, heights: Tensor) -> Tensor:
    """Regress Gaussians that have each box's own shape, with no one cell singled out.

    Nobody can tell the very centre of a long ship, so under `focal_loss` large objects score low.
    """
    heat, weight = torch.zeros_like(logits), torch.zeros_like(logits[:, 0])
    rows, columns = (torch.arange(side, device=logits.device) + 0.5 for side in logits.shape[2:])
    spread = targets.boxes[..., 2:4] / 6 + 0.4
    mass = 2 * math.pi * spread.prod(-1)
    for part in label_chunks(targets, logits.shape[2] * logits.shape[3]):
        x, y, _, _, angle = targets.boxes[:, part, None, None].unbind(-1)
        along, across = rotate(columns - x, rows[:, None] - y, -angle)
        long, short = spread[:, part, None, None].unbind(-1)
        bells = torch.exp(-((along / long) ** 2 + (across / short) ** 2) / 2)
        bells = (
            bells
            / bells.amax((2, 3), keepdim=True).clamp(min=0.1)
            * targets.valid[:, part, None, None]
        )
        channel = targets.labels[:, part, None, None].expand_as(bells)
        heat = heat.scatter_reduce(1, channel, bells * heights[:, part, None, None], "amax")
        # An object counts by the root of its area, or large ones would drown the small.
        weight = torch.maximum(weight, ((bells > 0.05) * mass[:, part, None, None].rsqrt()).amax(1))
    weight = torch.where(weight > 0, weight, 0.4)[:, None]
    # The focal term gives up on faint background, which would then stay above the score floor.
    loss = quality_focal(logits, heat) + 0.005 * F.softplus(logits) * (heat < 0.01)
    return 4 * (loss * weight).sum() / (mass.sqrt() * targets.valid).sum().clamp(min=4)


class Merge(nn.Module):
    """Bring a deep map up to a shallow one's size and mix the two."""

    def __init__(self, deep: int, shallow: int, width: int) -> None:
        super().__init__()
        self.refine = ConvNorm(nn.Conv2d(deep, width, 3, padding=1))
        self.mix = ConvNorm(nn.Conv2d(width + shallow, width, 1))

    def forward(self, deep: Tensor, shallow: Tensor) -> Tensor:
        deep = conv_relu(self.refine, doubled(deep, bilinear=True))
        return conv_relu(self.mix, torch.cat([deep, shallow], 1))


class BBAVectors(Detector):
    static = True

    def __init__(self, network: BBAVectorsNetwork, classes: int, weights: Path | None) -> None:
        super().__init__()
        self.network, self.limit = network, 512
        self.backbone = Backbone(network, weights)
        *shallows, deep = self.backbone.channels
        self.merges = nn.ModuleList()
        for shallow in reversed(shallows):
            width = min(shallow, network.width or shallow)
            self.merges.append(Merge(deep, shallow, width))
            deep = width
        self.heatmap = Head(deep, deep, classes)
        per_class(self.heatmap.output)
        sparse = max(deep, 128)  # these heads run at a few cells, so their width costs little
        self.offset = Head(deep, sparse, 2)
        self.shape = Head(deep, sparse, BOX_CHANNELS[network.variant], kernel=3)
        self.rotated = Head(deep, sparse, 1) if network.variant == "rh" else None
        assert self.heatmap.output.bias is not None
        nn.init.constant_(self.heatmap.output.bias, network.heatmap_bias)
        if network.iou_loss:  # IoU has no useful gradient at a box of no size
            assert self.shape.output.bias is not None
            start = encode_shape(torch.tensor([0, 0, 4, 4, -math.pi / 4]), network.variant)
            self.shape.output.bias.data.copy_(start)

    def features(self, images: Tensor) -> Tensor:
        maps: list[Tensor] = self.backbone(images)
        x = maps.pop()
        for merge in self.merges:
            x = merge(x, maps.pop())
        return x

    def regress(self, x: Tensor, cell: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return offset, shape and orientation logit at cells ``(B, N)``, and nowhere else."""
        patches = Cells([x]).patches(cell, self.shape.radius)
        offset = self.offset.at(*patches).unflatten(0, cell.shape)
        shape = self.shape.at(*patches).unflatten(0, cell.shape)
        return offset, shape, self.rotated.at(*patches).view(cell.shape) if self.rotated else None

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        network, x = self.network, self.features(images)
        logits = self.heatmap(x)
        boxes = torch.cat([targets.boxes[..., :4] / STRIDE, targets.boxes[..., 4:]], -1)
        in_cells = targets._replace(boxes=boxes)
        # A peak often falls beside the true centre, so cells near it may learn the box too.
        strays = boxes.repeat(1, network.stray_cells, 1)
        reach = (1 + strays[..., 2:4] / 3) * (torch.rand_like(strays[..., :2]) - 0.5)
        strayed = strays[..., :2] + torch.stack(
            rotate(reach[..., 0], reach[..., 1], strays[..., 4]), -1
        )
        column, row = torch.cat([boxes[..., :2], strayed], 1).floor().unbind(-1)
        column, row = column.clamp(0, x.shape[3] - 1), row.clamp(0, x.shape[2] - 1)
        boxes, cell = torch.cat([boxes, strays], 1), torch.stack([column, row], -1)
        valid = targets.valid.repeat(1, 1 + network.stray_cells)
        offset, shape, rotated = self.regress(x, row.long() * x.shape[3] + column.long())
        share, area = valid / valid.sum().clamp(min=1), boxes[..., 2] * boxes[..., 3]
        weight = share / area.sqrt().clamp(min=1) if network.iou_loss else share

        def error(found: Tensor, wanted: Tensor) -> Tensor:
            return (F.smooth_l1_loss(found, wanted, reduction="none").mean(-1) * weight).sum()

        losses = {
            "offset": error(offset, boxes[..., :2] - cell),
            "box": error(shape, encode_shape(boxes, network.variant)),
        }
        heights = torch.ones_like(in_cells.boxes[..., 0])
        if network.iou_loss:
            overlap = rotated_iou(boxes, fit_rectangle(cell + offset, shape))
            losses["iou"] = 5 * ((1 - overlap) * share).sum()
            # An object whose box is hard to get right should rank below one whose box is sure.
            usual = overlap.detach().unflatten(1, (1 + network.stray_cells, -1)).mean(1)
            heights = (usual / SURE_IOU).clamp(0.25, 1)
        losses["heatmap"] = (
            soft_heatmap_loss(logits, in_cells, heights)
            if network.soft_heatmap
            else focal_loss(logits, draw_heatmap(in_cells, logits.shape))
        )
        if rotated is not None:
            turned = area < UPRIGHT_IOU * envelope(boxes)[..., 2] * envelope(boxes)[..., 3]
            losses["orientation"] = F.binary_cross_entropy_with_logits(
                rotated, turned.float(), share, reduction="sum"
            )
        return losses

    def detect(self, images: Tensor, limit: int, floor: float) -> Candidates:
        x = self.features(images)
        heat = self.heatmap(x).sigmoid()
        highest = F.max_pool2d(heat, 3, 1, 1)
        kept = heat == highest
        if self.network.soft_heatmap:  # a peak's strong neighbours vote on its box
            kept |= (heat > (highest / 2).clamp(min=0.1)) & (
                highest == F.max_pool2d(highest, 3, 1, 1)
            )
        peaks = (heat * kept).flatten(1)
        scores, index = peaks.topk(min(limit, peaks.shape[1]))
        height, width = x.shape[2:]
        cell = index % (height * width)
        offset, shape, rotated = self.regress(x, cell)
        centre = torch.stack([cell % width, cell // width], -1) + offset
        if rotated is not None:
            rotated = rotated.sigmoid() > self.network.rotated_threshold
        corners = STRIDE * decode_shape(centre, shape, rotated, self.network.iou_loss)
        crowded = (peaks >= floor).sum(1) > limit
        return Candidates(corners, scores, index // (height * width), crowded)
