"""A second stage: pool each proposal, classify it and refine its box."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.detectors.assignment import match, sample
from obbstack.detectors.base import Targets, per_class, pick
from obbstack.detectors.boxes import (
    SURE_IOU,
    decode_offsets,
    encode_offsets,
    envelope,
    long_edge,
    rotated_iou,
    upright_iou,
)
from obbstack.detectors.pyramid import Cells, initialise
from obbstack.settings import RCNNNetwork

BINS = 7


class Stage(NamedTuple):
    """What tells one model's box head from another's."""

    spread: tuple[float, ...]  # the units of the five offsets
    enlarged: bool = False  # pool some ground around the proposal too
    upright: bool = False  # the proposals are upright, and are matched with the labels' envelopes
    class_offsets: bool = False
    turn: Callable[[Tensor, Tensor], Tensor] | None = None  # adapts pooled features to the angle


class RoIHead(nn.Module):
    spread: Tensor
    context: Tensor

    def __init__(self, network: RCNNNetwork, classes: int, stage: Stage) -> None:
        super().__init__()
        self.network, self.stage = network, stage
        self.hidden = nn.Sequential(
            nn.Linear(network.width * BINS**2, network.head_width),
            nn.ReLU(inplace=True),
            nn.Linear(network.head_width, network.head_width),
            nn.ReLU(inplace=True),
        )
        self.classify = nn.Linear(network.head_width, classes + 1)
        self.refine = nn.Linear(network.head_width, 5 * classes if stage.class_offsets else 5)
        for layer in self.hidden:
            initialise(layer)
        initialise(self.classify, 0.01)
        initialise(self.refine, 0.001)
        per_class(self.classify)
        if stage.class_offsets:
            per_class(self.refine, 5)
        context = [1, 1, 1.2, 1.4, 1] if stage.enlarged else [1.0] * 5
        self.register_buffer("spread", torch.tensor(stage.spread), persistent=False)
        self.register_buffer("context", torch.tensor(context), persistent=False)

    def forward(self, cells: Cells, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Return class logits, background last, and ``(B, R, 1 or classes, 5)`` offsets."""
        rois = rois * self.context
        size = (rois[..., 2] * rois[..., 3]).sqrt()
        level = (size / 56 + 1e-6).log2().floor().nan_to_num().clamp(0, 3).long()
        pooled = cells.roi_align(rois, level, BINS)
        if self.stage.turn is not None:
            pooled = self.stage.turn(pooled, rois[..., 4])
        hidden = self.hidden(pooled.flatten(2)).float()
        with torch.autocast(rois.device.type, enabled=False):
            return self.classify(hidden), self.refine(hidden).unflatten(-1, (-1, 5))

    def decode(self, offsets: Tensor, rois: Tensor) -> Tensor:
        return decode_offsets(offsets * self.spread, rois[..., None, :])

    def _label_rois(self, targets: Targets) -> Tensor:
        """The labels as proposals, with shaken copies that teach before real proposals are any good."""
        boxes = long_edge(targets.boxes)
        shaken = boxes.repeat(1, self.network.jittered_labels, 1)
        noise = torch.randn_like(shaken) * 0.1
        noise[..., 2:4] *= 2
        boxes = torch.cat([boxes, decode_offsets(noise, shaken)], 1)
        return F.pad(envelope(boxes), (0, 1)) if self.stage.upright else boxes

    def losses(
        self, cells: Cells, rois: Tensor, real: Tensor, targets: Targets
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Learn from proposals, of which ``real`` marks those that fill their slot.

        Also returns the refined samples, and which of them may serve as the next stage's proposals.
        """
        proposals, labels = rois.shape[1], targets.valid.shape[1]
        rois = torch.cat([rois, self._label_rois(targets)], 1)
        real = torch.cat([real, targets.valid.repeat(1, 1 + self.network.jittered_labels)], 1)
        if self.stage.upright:
            found = match(rois, targets._replace(boxes=envelope(targets.boxes)), upright_iou)
        else:
            found = match(rois, targets, rotated_iou, budget=1 << 22)
        hit, count = found.iou >= 0.5, self.network.roi_samples
        index, positive, used = sample(real & hit, real & ~hit, count, count // 4)
        rois, row = pick(rois, index), pick(found.label, index)
        logits, offsets = self(cells, rois)
        label = pick(targets.labels, row)
        if self.stage.class_offsets:
            offsets = offsets.gather(2, label[..., None, None].expand(-1, -1, 1, 5))
        wanted = encode_offsets(pick(targets.boxes, row), rois) / self.spread
        error = F.smooth_l1_loss(offsets[:, :, 0], wanted * positive[..., None], reduction="none")
        refined, belief = self.decode(offsets.detach(), rois)[:, :, 0], positive.float()
        if self.network.score_fit:
            fit = rotated_iou(pick(targets.boxes, row), refined)
            belief = belief * ((fit - 0.3) / (SURE_IOU - 0.3)).clamp(0, 1)
        logs = logits.log_softmax(-1)
        surprise = -torch.lerp(logs[..., -1], logs.gather(2, label[..., None])[..., 0], belief)
        share = used / used.sum().clamp(min=1)
        losses = {
            "class": (surprise * share).sum(),
            "box": (error.sum(-1) * positive * share).sum(),
        }
        was_label = (index >= proposals) & (index < proposals + labels)
        return losses, refined, used & ~was_label
