"""Layers whose features turn with their input, in steps of 45 degrees.

C channels are C / 8 *fields* in eight orientations, and channel ``orientation * fields + field``
holds one of them: in channels-last memory a field's statistics then need no copy.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from obbstack.detectors.backbone import ConvNorm, ResidualBlock

TURNS = 8


def filter_basis(kernel: int) -> Tensor:
    """Return ``(TURNS, functions, kernel, kernel)``: rings times circular harmonics, turned exactly."""
    steps = torch.arange(kernel, dtype=torch.float64) - kernel // 2
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    radius = torch.hypot(x, y).expand(TURNS, -1, -1)
    angle = (
        torch.atan2(y, x) - torch.arange(TURNS, dtype=torch.float64).view(-1, 1, 1) * math.pi / 4
    )
    functions = [(radius == 0).double()]
    for ring in range(1, kernel // 2 + 1):
        bell = torch.exp(-0.5 * ((radius - ring) / (0.4 if ring == kernel // 2 else 0.6)) ** 2)
        waves = (wave(m * angle) for m in range(1, 3 * ring + 1) for wave in (torch.cos, torch.sin))
        functions += [bell, *(bell * wave * (radius > 0) for wave in waves)]
    basis = torch.stack(functions, 1)
    return (basis / basis.square().sum((2, 3), keepdim=True).mean(0).sqrt()).float()


class GroupConv(nn.Module):
    """An ordinary convolution whose kernel is expanded from an eighth as many parameters.

    With three input channels it lifts an image to fields.
    """

    expansion: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        padding: int = 0,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.kernel_size = stride, padding, kernel
        self.turns = 1 if inputs == 3 else TURNS
        basis = filter_basis(kernel).flatten(2)
        functions = basis.shape[1]
        # Orientation i turns the filter and also moves its input orientations on by i.
        moves = torch.stack([torch.eye(self.turns).roll(i, 0) for i in range(TURNS)])
        expansion = torch.einsum("ibs,ijd->isjbd", basis, moves).flatten(3).flatten(0, 2)
        self.register_buffer("expansion", expansion.contiguous(), persistent=False)
        self.weight = nn.Parameter(
            torch.randn(outputs // TURNS, functions, inputs) / math.sqrt(inputs * functions)
        )
        self.bias = nn.Parameter(torch.zeros(outputs // TURNS)) if bias else None

    def kernel(self) -> Tensor:
        fields, side = len(self.weight), self.kernel_size
        weight = self.weight.view(fields, self.expansion.shape[1], -1).transpose(0, 1).flatten(1)
        with torch.autocast(weight.device.type, enabled=False):
            turned = (self.expansion @ weight).view(TURNS, side * side * self.turns, fields, -1)
        return turned.transpose(1, 2).reshape(TURNS * fields, side, side, -1).permute(0, 3, 1, 2)

    def channel_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.repeat(TURNS)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.kernel(), self.channel_bias(), self.stride, self.padding)


class FieldNorm(nn.BatchNorm2d):
    """Batch norm with one mean, variance, scale and shift for all orientations of a field."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels // TURNS)

    def per_channel(self) -> nn.BatchNorm2d:
        """Return the ordinary norm that does the same while the statistics are fixed."""
        norm = nn.BatchNorm2d(self.num_features * TURNS)
        state = {name: x.repeat(TURNS) if x.dim() else x for name, x in self.state_dict().items()}
        norm.load_state_dict(state, assign=True)
        return norm

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        wide = x.permute(0, 2, 3, 1).reshape(batch, height, width * TURNS, -1).permute(0, 3, 1, 2)
        return (
            super()
            .forward(wide)
            .permute(0, 2, 3, 1)
            .reshape(batch, height, width, channels)
            .permute(0, 3, 1, 2)
        )


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [GroupConv(inputs, outputs, kernel, stride, kernel // 2, bias=False), FieldNorm(outputs)]


class Block(ResidualBlock):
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
            layers += [*conv_norm(before, after, *shape), nn.ReLU()]
        self.path = nn.Sequential(*layers[:-1])
        changes = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*conv_norm(inputs, outputs, 1, stride) if changes else ())


def expand_filters(module: nn.Module) -> None:
    """Replace group convolutions, and the norms that follow them, by ordinary ones."""
    for (name, layer), (after, norm) in pairwise([*module.named_children(), ("", nn.Identity())]):
        if not isinstance(layer, GroupConv):
            expand_filters(layer)
            continue
        kernel, bias = layer.kernel(), layer.channel_bias()
        shape = kernel.shape[1], len(kernel), layer.kernel_size, layer.stride, layer.padding
        conv = nn.Conv2d(*shape, device="meta")
        conv.weight, conv.bias = nn.Parameter(kernel), None if bias is None else nn.Parameter(bias)
        setattr(module, name, conv)
        if isinstance(norm, FieldNorm):
            setattr(module, name, ConvNorm(conv, norm.per_channel()))
            setattr(module, after, nn.Identity())


def turn_fields(pooled: Tensor, angle: Tensor) -> Tensor:
    """RiRoIAlign's second half: shift ``(B, R, bins, bins, C)`` orientations by each box's own angle."""
    # Two reads and a blend compile to one pass, where a product with 8 x 8 matrices takes three.
    steps, width = angle[..., None, None, None] / (math.pi / 4), pooled.shape[-1]
    whole, channels = steps.floor(), torch.arange(width, device=angle.device)
    before, after = (
        pooled.gather(-1, ((channels + shift * (width // TURNS)) % width).expand_as(pooled))
        for shift in (whole.long(), whole.long() + 1)
    )
    return before.lerp(after, (steps - whole).to(pooled.dtype))
