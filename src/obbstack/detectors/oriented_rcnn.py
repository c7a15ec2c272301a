"""Oriented R-CNN (Xie et al., 2021): rotated proposals, then one head on rotated RoIAlign."""

from pathlib import Path

from obbstack.detectors.backbone import Backbone
from obbstack.detectors.pyramid import FeaturePyramid
from obbstack.detectors.roi_head import Stage
from obbstack.detectors.two_stage import TwoStage
from obbstack.settings import RCNNNetwork


class OrientedRCNN(TwoStage):
    def __init__(self, network: RCNNNetwork, classes: int, weights: Path | None) -> None:
        backbone = Backbone(network, weights)
        pyramid = FeaturePyramid(backbone.channels, network.width)
        super().__init__(
            network, classes, backbone, pyramid, [Stage((0.1, 0.1, 0.2, 0.2, 0.1), enlarged=True)]
        )
