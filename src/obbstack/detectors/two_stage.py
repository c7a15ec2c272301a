"""What Oriented R-CNN, RoI Transformer and ReDet share: proposals, then a chain of box heads."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from obbstack.detectors.base import Candidates, Detector, Targets
from obbstack.detectors.boxes import to_corners
from obbstack.detectors.proposals import ProposalNetwork, make_anchors
from obbstack.detectors.pyramid import Cells
from obbstack.detectors.roi_head import RoIHead, Stage
from obbstack.settings import RCNNNetwork


class TwoStage(Detector):
    static = True

    def __init__(
        self,
        network: RCNNNetwork,
        classes: int,
        backbone: nn.Module,
        pyramid: nn.Module,
        stages: Sequence[Stage],
    ) -> None:
        super().__init__()
        self.network, self.limit = network, network.proposals
        self.backbone, self.pyramid = backbone, pyramid
        self.proposer = ProposalNetwork(network, oriented=not stages[0].upright)
        self.heads: list[RoIHead] = nn.ModuleList(
            RoIHead(network, classes, stage) for stage in stages
        )  # type: ignore[assignment]

    def _propose(self, images: Tensor, count: int) -> tuple[Cells, Tensor, Tensor, Tensor]:
        maps = self.pyramid(self.backbone(images))
        anchors = make_anchors(maps, self.network.anchor_scale)
        rois, objectness = self.proposer.propose(maps, anchors, count)
        return Cells(maps), anchors, rois, objectness != -torch.inf

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        cells, anchors, rois, real = self._propose(images, self.limit)
        losses = self.proposer.losses(cells, anchors, targets, images.shape[2:])
        for number, head in enumerate(self.heads, 1):
            own, rois, real = head.losses(cells, rois, real, targets)
            losses |= {f"{name} {number}": loss for name, loss in own.items()}
        return losses

    def detect(self, images: Tensor, limit: int, floor: float) -> Candidates:
        cells, _, rois, real = self._propose(images, limit)
        opinions = []
        for head in self.heads:
            logits, offsets = head(cells, rois)
            boxes = head.decode(offsets, rois)
            opinions.append(logits)
            rois = boxes[:, :, 0]
        scores = torch.stack(opinions).mean(0).softmax(-1)[..., :-1] * real[..., None]
        corners = to_corners(boxes).expand(*scores.shape, 4, 2)
        labels = torch.arange(scores.shape[-1], device=images.device).expand_as(scores)
        # Where half the proposals are taken for objects, there were too few to go round.
        crowded = (scores.sum(-1) > 0.5).sum(1) > real.sum(1) / 2
        return Candidates(corners.flatten(1, 2), scores.flatten(1), labels.flatten(1), crowded)
