"""ReDet (Han et al., 2021): RoI Transformer on a rotation-equivariant ResNet and pyramid."""

from itertools import pairwise
from pathlib import Path

from torch import Tensor, nn

from obbstack.detectors.backbone import Trunk
from obbstack.detectors.equivariant import TURNS, FieldNorm, GroupConv, turn_fields
from obbstack.detectors.pyramid import FeaturePyramid
from obbstack.detectors.roi_transformer import cascade
from obbstack.detectors.two_stage import TwoStage
from obbstack.errors import InputError
from obbstack.settings import ReDetNetwork

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [GroupConv(inputs, outputs, kernel, stride, kernel // 2, bias=False), FieldNorm(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        widths = (
            (inputs, outputs // 4, outputs // 4, outputs)
            if bottleneck
            else (inputs, outputs, outputs)
        )
        shapes = ((1, 1), (3, stride), (1, 1)) if bottleneck else ((3, stride), (3, 1))
        layers: list[nn.Module] = []
        for (before, after), shape in zip(pairwise(widths), shapes, strict=True):
            layers += [*_conv_norm(before, after, *shape), nn.ReLU()]
        self.path = nn.Sequential(*layers[:-1])
        changes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*_conv_norm(inputs, outputs, 1, stride) if changes else ())

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.path(x) + self.shortcut(x)
        return total.relu_()


class ReResNet(Trunk):
    def __init__(self, network: ReDetNetwork) -> None:
        super().__init__((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        bottleneck = network.depth == 50
        self.channels = [(256 if bottleneck else 64) << stage for stage in range(4)]
        self.stem = nn.Sequential(*_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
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
