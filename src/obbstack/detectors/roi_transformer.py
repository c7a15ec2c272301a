"""RoI Transformer (Ding et al., 2019): one head turns upright proposals, a second refines them."""

import math
from pathlib import Path

from obbstack.detectors.backbone import Backbone
from obbstack.detectors.pyramid import FeaturePyramid
from obbstack.detectors.roi_head import Stage
from obbstack.detectors.two_stage import TwoStage
from obbstack.settings import CascadeNetwork


def cascade(network: CascadeNetwork) -> tuple[Stage, Stage]:
    unit = 0.1 if network.sharp_angles else 1.0
    return (
        Stage((0.1, 0.1, 0.2, 0.2, 2 * math.pi * unit), upright=True),
        Stage(
            (0.05, 0.05, 0.1, 0.1, 0.5 * unit), enlarged=network.enlarge_rois, class_offsets=True
        ),
    )


class RoITransformer(TwoStage):
    def __init__(self, network: CascadeNetwork, classes: int, weights: Path | None) -> None:
        backbone = Backbone(network, weights)
        pyramid = FeaturePyramid(backbone.channels, network.width)
        super().__init__(network, classes, backbone, pyramid, cascade(network))
