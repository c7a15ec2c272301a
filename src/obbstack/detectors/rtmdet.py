"""RTMDet-R (Lyu et al., 2022): one stage, with labels assigned by what each point already predicts."""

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
    pick,
    quality_focal,
)
from obbstack.detectors.boxes import rotate, rotated_iou, to_corners
from obbstack.detectors.pyramid import doubled, flatten, initialise
from obbstack.settings import RTMDetNetwork

STRIDES = (8, 16, 32)
MOST_POINTS = 13  # that one label can take


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(ConvNorm(conv), nn.SiLU())


class CrossStage(nn.Module):
    """Half the channels pass through the blocks and half go round them."""

    def __init__(self, inputs: int, outputs: int, blocks: int) -> None:
        super().__init__()
        half = outputs // 2
        layers = [unit(inputs, half)]
        for _ in range(blocks):
            layers += [unit(half, half, 3), unit(half, half, 5, groups=half), unit(half, half)]
        self.through = nn.Sequential(*layers)
        self.around = unit(inputs, half)
        self.mix = unit(2 * half, outputs)

    def forward(self, *maps: Tensor) -> Tensor:
        x = torch.cat(maps, 1)
        return self.mix.forward(torch.cat([self.through(x), self.around(x)], 1))


class Neck(nn.Module):
    """A pyramid that runs down from the deepest map and up again."""

    def __init__(self, channels: list[int], width: int, blocks: int) -> None:
        super().__init__()
        c3, c4, c5 = channels
        self.reduce5, self.reduce4 = unit(c5, 2 * width), unit(2 * width, width)
        self.top4 = CrossStage(2 * width + c4, 2 * width, blocks)
        self.top3 = CrossStage(width + c3, width, blocks)
        self.down3, self.down4 = unit(width, width, 3, 2), unit(2 * width, 2 * width, 3, 2)
        self.up4 = CrossStage(2 * width, 2 * width, blocks)
        self.up5 = CrossStage(4 * width, 4 * width, blocks)
        self.outputs = nn.ModuleList(unit(width << level, width, 3) for level in range(3))

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> list[Tensor]:
        r5 = self.reduce5(c5)
        r4 = self.reduce4(self.top4(doubled(r5), c4))
        n3 = self.top3(doubled(r4), c3)
        n4 = self.up4(self.down3(n3), r4)
        n5 = self.up5(self.down4(n4), r5)
        return [output(x) for output, x in zip(self.outputs, (n3, n4, n5), strict=True)]


class Tower(nn.Module):
    """Two convolutions that the levels share, with each level's own norms and output layer."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(2 * len(STRIDES)))
        self.outputs = nn.ModuleList(nn.Conv2d(width, outputs, 1) for _ in STRIDES)
        for layer in self.modules():
            initialise(layer, 0.01)

    def forward(self, maps: list[Tensor]) -> Tensor:
        results = []
        for level, x in enumerate(maps):
            for depth, conv in enumerate(self.convs):
                x = F.silu(self.norms[2 * level + depth](conv(x)))
            with torch.autocast(x.device.type, enabled=False):
                results.append(self.outputs[level](x.float()))
        return flatten(results)


@torch.no_grad()
def assign(
    logits: Tensor, boxes: Tensor, points: Tensor, targets: Targets, budget: int = 1 << 22
) -> tuple[Tensor, Tensor]:
    """Return the row of each point's label, and its box's IoU with it: 0 for the background."""
    chunks = label_chunks(targets, len(points), budget)

    def placed(part: slice) -> tuple[Tensor, Tensor]:
        x, y, w, h, angle = targets.boxes[:, part, None].unbind(-1)
        along, across = rotate(points[:, 0] - x, points[:, 1] - y, -angle)
        distance = torch.hypot(along, across) / points[:, 2]
        # The nearest points count as inside, or a label smaller than a cell would never be learned.
        inside = ((along.abs() < w / 2) & (across.abs() < h / 2)) | (
            (distance < 0.75) & (points[:, 2] == STRIDES[0])
        )
        return distance, inside & targets.valid[:, part, None]

    candidate = torch.stack([placed(part)[1].any(1) for part in chunks]).any(0)
    as_background = quality_focal(logits, torch.zeros_like(logits))
    least = torch.full_like(candidate, torch.inf, dtype=logits.dtype)
    row, quality = torch.zeros_like(candidate, dtype=torch.long), torch.zeros_like(least)
    for part in chunks:
        usable, label = candidate[:, None] & targets.valid[:, part, None], targets.labels[:, part]
        iou = rotated_iou(targets.boxes[:, part, None], boxes[:, None]) * usable
        cost = (
            as_background.sum(-1)[:, None]
            - pick(as_background.mT, label)
            + quality_focal(pick(logits.mT, label), iou)
        )
        cost += -3 * (iou + 1e-7).log() + 10 ** (placed(part)[0] - 3).clamp(max=20)
        most = min(MOST_POINTS, len(points))
        cheapest, index = torch.where(usable, cost, torch.inf).topk(most, largest=False)
        share = iou.topk(most).values.sum(-1, keepdim=True).floor().clamp(min=1)
        cheapest = torch.where(torch.arange(most, device=cost.device) < share, cheapest, torch.inf)
        cost, taker = torch.full_like(cost, torch.inf).scatter(2, index, cheapest).min(1)
        cheaper = cost < least
        row, least = torch.where(cheaper, taker + part.start, row), torch.minimum(cost, least)
        quality = torch.where(cheaper, iou.gather(1, taker[:, None])[:, 0], quality)
    return row, quality


class RTMDet(Detector):
    static = True

    def __init__(self, network: RTMDetNetwork, classes: int, weights: Path | None) -> None:
        super().__init__()
        # A dozen points answer to each object, and examining more of them costs next to nothing.
        self.network, self.limit = network, 4096
        self.backbone = Backbone(network, weights)
        self.neck = Neck(self.backbone.channels[1:], network.width, network.neck_blocks)
        self.classify, self.locate = Tower(network.width, classes), Tower(network.width, 5)
        for layer in self.classify.outputs:
            nn.init.constant_(layer.bias, -4.595)  # type: ignore[arg-type]
            per_class(layer)

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return every point's logits and rectangle, and the points as ``x, y, stride``."""
        maps, grids = self.neck(*self.backbone(images)[1:]), []
        for stride, level in zip(STRIDES, maps, strict=True):
            steps = (
                torch.arange(0.0, side * stride, stride, device=level.device)
                for side in level.shape[2:]
            )
            y, x = torch.meshgrid(*steps, indexing="ij")
            grids.append(torch.stack([x, y, torch.full_like(x, stride)], -1).flatten(0, 1))
        points, output = torch.cat(grids), self.locate(maps)
        left, top, right, bottom = (output[..., :4].clamp(max=8).exp() * points[:, 2:]).unbind(-1)
        dx, dy = rotate((right - left) / 2, (bottom - top) / 2, output[..., 4])
        boxes = torch.stack(
            [points[:, 0] + dx, points[:, 1] + dy, left + right, top + bottom, output[..., 4]], -1
        )
        return self.classify(maps), boxes, points

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        logits, boxes, points = self.predict(images)
        row, quality = assign(logits, boxes, points, targets)
        wanted = torch.zeros_like(logits).scatter(
            2, pick(targets.labels, row)[..., None], quality[..., None]
        )
        overlap, total = rotated_iou(pick(targets.boxes, row), boxes), quality.sum().clamp(min=1)
        return {
            "class": quality_focal(logits, wanted).sum() / total,
            "iou": 2 * (quality * (1 - overlap)).sum() / total,
        }

    def detect(self, images: Tensor, limit: int, floor: float) -> Candidates:
        logits, boxes, _ = self.predict(images)
        everything, classes = logits.sigmoid().flatten(1), logits.shape[-1]
        scores, index = everything.topk(min(limit, everything.shape[1]))
        crowded = (everything >= floor).sum(1) > limit
        return Candidates(
            to_corners(pick(boxes, index // classes)), scores, index % classes, crowded
        )
