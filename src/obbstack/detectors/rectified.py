"""A convolution, its bias, a residual and ReLU as one cuDNN kernel, wherever no gradient is wanted.

Apart, the last three take longer than the convolution.
"""

import torch
from torch import Tensor, nn

HAS_CUDNN = torch.version.cuda is not None


@torch.library.custom_op("obbstack::conv_relu", mutates_args=())
def _fused(
    x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor | None, shape: list[int], groups: int
) -> Tensor:
    x, how = x.contiguous(memory_format=torch.channels_last), (shape[:2], shape[2:4], shape[4:])
    if skip is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *how, groups)
    skip = skip.contiguous(memory_format=torch.channels_last)
    return torch.cudnn_convolution_add_relu(x, weight, skip, 1, bias, *how, groups)


@_fused.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor, skip: Tensor | None, shape: list[int], groups: int
) -> Tensor:
    plain = torch.conv2d(x, weight, None, shape[:2], shape[2:4], shape[4:], groups)
    return plain.contiguous(memory_format=torch.channels_last)


def conv_relu(conv: nn.Module, x: Tensor, skip: Tensor | None = None) -> Tensor:
    """Return ``relu(conv(x) + skip)``."""
    fusable = HAS_CUDNN and x.is_cuda and not torch.is_grad_enabled()
    if not (fusable and isinstance(conv, nn.Conv2d) and conv.bias is not None):
        return (conv(x) if skip is None else conv(x) + skip).relu_()
    kind = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
    shape = [*conv.stride, *conv.padding, *conv.dilation]
    return _fused(x.to(kind), conv.weight.to(kind), conv.bias.to(kind), skip, shape, conv.groups)
