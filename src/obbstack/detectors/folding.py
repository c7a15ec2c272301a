"""Doing once, before inference, the arithmetic that involves only weights."""

import copy
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, TypeVar

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from obbstack.detectors.backbone import ConvNorm, ResidualBlock
from obbstack.detectors.base import Detector
from obbstack.detectors.rectified import conv_relu

Model = TypeVar("Model", bound=nn.Module)


class Folded(nn.Conv2d):
    """A convolution that stands for one and its norm."""

    def __init__(self, pair: ConvNorm) -> None:
        conv = pair.conv
        shape: Any = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        super().__init__(conv.in_channels, conv.out_channels, *shape, device="meta")  # type: ignore[misc]
        self.weight, self.bias = map(nn.Parameter, pair.folded())


class Rectified(nn.Module):
    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        return conv_relu(self.conv, x)


class Residual(nn.Module):
    """A ResNet's block, in which every convolution takes its ReLU with it."""

    def __init__(self, path: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.path, self.last = nn.Sequential(*map(Rectified, path[:-1])), path[-1]
        self.shortcut = nn.Sequential(*shortcut)
        # The shortcut's bias costs nothing in the last layer.
        if shortcut and isinstance(shortcut[-1], Folded):
            self.last.bias += shortcut[-1].bias  # type: ignore[operator]
            shortcut[-1].bias = None

    def forward(self, x: Tensor) -> Tensor:
        return conv_relu(self.last, self.path(x), self.shortcut(x))


def _working(layers: Iterable[nn.Module]) -> list[nn.Module]:
    return [layer for layer in layers if not isinstance(layer, nn.Identity)]


def _as_residual(block: nn.Module) -> nn.Module:
    """Return the block as it is if it holds more than convolutions and ReLUs, such as attention."""
    if isinstance(block, ResidualBlock):
        path, shortcut = _working(block.path), _working(block.shortcut)
    elif type(block) in (BasicBlock, Bottleneck):
        parts = dict(block.named_children())
        shortcut = _working(parts.pop("downsample", nn.Sequential()).children())
        path = _working(parts.values())
    else:
        return block
    if not all(isinstance(layer, Folded | nn.ReLU) for layer in path):
        return block
    return Residual([layer for layer in path if isinstance(layer, Folded)], shortcut)


def _fold(module: nn.Module, dtype: torch.dtype) -> None:
    for name, layer in list(module.named_children()):
        if isinstance(layer, ConvNorm):
            setattr(module, name, Folded(layer).to(dtype))
        else:
            _fold(layer, dtype)
            setattr(module, name, _as_residual(layer))


def _fuse_stems(model: nn.Module) -> None:
    for chain in (m for m in list(model.modules()) if isinstance(m, nn.Sequential | nn.ModuleDict)):
        named = [pair for pair in chain.named_children() if not isinstance(pair[1], nn.Identity)]
        for (name, conv), (after, activation) in pairwise(named):
            if isinstance(conv, Folded) and isinstance(activation, nn.ReLU):
                setattr(chain, name, Rectified(conv))
                setattr(chain, after, nn.Identity())


@torch.no_grad()
def folded(model: Model, dtype: torch.dtype) -> Model:
    """Return a copy in which filters are expanded and norms folded in, as ``dtype`` convolutions."""
    model = copy.deepcopy(model)
    if isinstance(model, Detector):
        model.expand()
    _fold(model, dtype)
    _fuse_stems(model)
    return model.eval().requires_grad_(False)
