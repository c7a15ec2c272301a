"""Doing once, before inference, the arithmetic that involves only weights."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn

from obbstack.detectors.backbone import ConvNorm
from obbstack.detectors.equivariant import FieldNorm, GroupConv

Model = TypeVar("Model", bound=nn.Module)


def _with_weights(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> nn.Conv2d:
    conv.weight, conv.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return conv


def _expanded(layer: GroupConv) -> nn.Conv2d:
    kernel = layer.kernel()
    outputs, inputs, side, _ = kernel.shape
    conv = nn.Conv2d(inputs, outputs, side, layer.stride, layer.padding, device="meta")
    return _with_weights(conv, kernel, layer.channel_bias())


def _fold(module: nn.Module, dtype: torch.dtype) -> None:
    children = list(module.named_children())
    for (name, layer), (after, norm) in zip(children, [*children[1:], ("", None)], strict=False):
        if isinstance(layer, GroupConv):
            layer = _expanded(layer)
            if isinstance(norm, FieldNorm):
                layer = ConvNorm(layer, norm.per_channel())
                setattr(module, after, nn.Identity())
            else:
                setattr(module, name, layer.to(dtype))
        if isinstance(layer, ConvNorm):
            setattr(module, name, _with_weights(layer.conv, *layer.folded()).to(dtype))
        else:
            _fold(layer, dtype)


@torch.no_grad()
def folded(model: Model, dtype: torch.dtype) -> Model:
    """Return a copy in which filters are expanded and norms folded in, as ``dtype`` convolutions."""
    model = copy.deepcopy(model)
    _fold(model, dtype)
    return model.eval().requires_grad_(False)
