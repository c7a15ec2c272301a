"""ReDet (Han et al., 2021): RoI Transformer on a rotation-equivariant ResNet and pyramid."""

from itertools import pairwise
from pathlib import Path

from torch import Tensor, nn

from obbstack.detectors.backbone import Trunk
from obbstack.detectors.conversion import FIRST_FILTER, load_published
from obbstack.detectors.equivariant import (
    TURNS,
    Block,
    GroupConv,
    conv_norm,
    expand_filters,
    turn_fields,
)
from obbstack.detectors.pyramid import FeaturePyramid
from obbstack.detectors.roi_transformer import cascade
from obbstack.detectors.two_stage import TwoStage
from obbstack.errors import InputError
from obbstack.settings import ReDetNetwork

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class ReResNet(Trunk):
    def __init__(self, network: ReDetNetwork) -> None:
        super().__init__((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        bottleneck = network.depth == 50
        self.channels = [(256 if bottleneck else 64) << stage for stage in range(4)]
        self.stem = nn.Sequential(*conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.ModuleList()
        for stage, (before, after) in enumerate(pairwise([64, *self.channels])):
            rest = (
                Block(after, after, 1, bottleneck) for _ in range(BLOCKS[network.depth][stage] - 1)
            )
            self.stages.append(
                nn.Sequential(Block(before, after, 2 if stage else 1, bottleneck), *rest)
            )
        self.freeze([self.stem, *self.stages][: network.frozen_stages], network.frozen_norms)

    def maps(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class ReDet(TwoStage):
    """Ordinary weights do not fit these layers, so ``weights`` can only be a teacher to distil."""

    def __init__(self, network: ReDetNetwork, classes: int, weights: Path | None) -> None:
        if network.width % TURNS:
            raise InputError(f"ReDet's width must be a multiple of {TURNS}")
        backbone, (first, second) = ReResNet(network), cascade(network)
        pyramid = FeaturePyramid(backbone.channels, network.width, GroupConv)
        super().__init__(
            network, classes, backbone, pyramid, [first, second._replace(turn=turn_fields)]
        )

    def take_published(self, state: dict[str, Tensor], source: str) -> bool:
        assert isinstance(self.backbone, ReResNet)
        if FIRST_FILTER in state:
            load_published(self.backbone.stem, self.backbone.stages, state, source)
        return FIRST_FILTER in state

    def expand(self) -> None:
        expand_filters(self)
