"""A timm network that turns images into feature maps."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.errors import InputError
from obbstack.settings import Network

STRIDES = (4, 8, 16, 32)


class ConvNorm(nn.Module):
    """A convolution and its batch norm: one convolution whenever the statistics are fixed."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm or nn.BatchNorm2d(conv.out_channels)

    def folded(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the one convolution."""
        conv, norm = self.conv, self.norm
        assert norm.running_mean is not None
        assert norm.running_var is not None
        gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
        return conv.weight * gain[:, None, None, None], norm.bias - mean * gain

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if self.norm.training:
            return self.norm.forward(conv(x))
        return F.conv2d(x, *self.folded(), conv.stride, conv.padding, conv.dilation, conv.groups)


class ResidualBlock(nn.Module):
    """Both chains hold only convolutions, norms and ReLUs, which lets inference fuse them."""

    path: nn.Sequential
    shortcut: nn.Sequential

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.path(x) + self.shortcut(x)
        return total.relu_()


def _pair_norms(module: nn.Module) -> None:
    """In a ResNet, a norm that is registered after a convolution is applied to its output."""
    children = list(module.named_children())
    for (name, conv), (norm_name, norm) in pairwise(children):
        if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
            setattr(module, name, ConvNorm(conv, norm))
            setattr(module, norm_name, nn.Identity())
    for _, child in children:
        _pair_norms(child)


class Trunk(nn.Module, ABC):
    """Normalises images and returns their maps at strides 4 to 32, channels first."""

    mean: Tensor
    std: Tensor
    channels: list[int]

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))
        self.frozen: list[nn.Module] = []

    def freeze(self, layers: list[nn.Module], norms: bool) -> None:
        """Stop ``layers`` from learning and, with ``norms``, fix all batch-norm statistics."""
        for layer in layers:
            layer.requires_grad_(False)
        self.frozen = layers + [
            m for m in self.modules() if norms and isinstance(m, nn.BatchNorm2d)
        ]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.frozen:
            layer.eval()
        return self

    @abstractmethod
    def maps(self, images: Tensor) -> list[Tensor]: ...

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.maps(
            ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        )


class Backbone(Trunk):
    def __init__(self, network: Network, weights: Path | None = None) -> None:
        name = network.backbone
        options: dict[str, Any] = {}
        if swin := name.startswith("swin"):
            # At the default 224 pixels timm would drop the last stage's window shift.
            options = {"strict_img_size": False, "img_size": 1024, "drop_path_rate": 0.2}
        if weights is not None:
            options |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights)}}
        try:
            body: Any = timm.create_model(name, features_only=True, **options)
        except Exception as error:  # timm and safetensors raise many types
            source = f" with {weights}" if weights else ""
            raise InputError(f"backbone {name}{source}: {str(error)[:300]}") from None
        statistics = (
            body.pretrained_cfg
            if network.imagenet_statistics
            else {"mean": [0.5] * 3, "std": [1.0] * 3}
        )
        super().__init__(statistics["mean"], statistics["std"])
        self.body, self.swin = body, swin
        strides = self.body.feature_info.reduction()
        if not set(STRIDES) <= set(strides):
            raise InputError(f"backbone {name} has maps at strides {strides}, not at {STRIDES}")
        self.taps = [strides.index(stride) for stride in STRIDES]
        self.channels = [self.body.feature_info.channels()[tap] for tap in self.taps]
        # Swin's stages end without a norm, so each output gets its own.
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in self.channels if self.swin)
        if name.startswith(("resnet", "resnext")):
            _pair_norms(self.body)
        self.freeze(self._early_layers(network.frozen_stages), network.frozen_norms)

    def _early_layers(self, stages: int) -> list[nn.Module]:
        """The layers that end in the first ``stages`` feature maps; a ResNet's stem is one."""
        if not stages:
            return []
        last = self.body.feature_info.module_name(stages - 1).replace(".", "_")
        names = [name for name, _ in self.body.named_children()]
        if last not in names:
            raise InputError("this backbone's stages cannot be frozen: set frozen_stages to 0")
        return list(self.body.children())[: names.index(last) + 1]

    def maps(self, images: Tensor) -> list[Tensor]:
        outputs = self.body(images)
        maps = [outputs[tap] for tap in self.taps]
        if self.swin:
            maps = [norm(x).permute(0, 3, 1, 2) for norm, x in zip(self.norms, maps, strict=True)]
        return maps
