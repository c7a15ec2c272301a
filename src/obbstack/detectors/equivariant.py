"""Layers whose features turn with their input, in steps of 45 degrees.

C channels are C / 8 *fields* in eight orientations, and channel ``orientation * fields + field``
holds one of them: in channels-last memory a field's statistics then need no copy.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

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

    basis: Tensor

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
        self.register_buffer("basis", filter_basis(kernel).flatten(2), persistent=False)
        self.turns = 1 if inputs == 3 else TURNS
        functions = self.basis.shape[1]
        self.weight = nn.Parameter(
            torch.randn(outputs // TURNS, functions, inputs) / math.sqrt(inputs * functions)
        )
        self.bias = nn.Parameter(torch.zeros(outputs // TURNS)) if bias else None
        self._expanded: tuple[object, Tensor] | None = None

    def kernel(self) -> Tensor:
        fields = self.weight.shape[2] // self.turns
        with torch.autocast(self.weight.device.type, enabled=False):
            turned = [
                (self.basis[i].T @ self.weight).roll(i % self.turns * fields, 2)
                for i in range(TURNS)
            ]
        return (
            torch.cat(turned).unflatten(1, (self.kernel_size, self.kernel_size)).permute(0, 3, 1, 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.training or not torch.is_inference_mode_enabled():
            self._expanded, kernel = None, self.kernel()
        else:
            state = (self.weight._version, self.weight.data_ptr())
            if self._expanded is None or self._expanded[0] != state:
                self._expanded = state, self.kernel()
            kernel = self._expanded[1]
        bias = None if self.bias is None else self.bias.repeat(TURNS)
        return F.conv2d(x, kernel, bias, self.stride, self.padding)


class FieldNorm(nn.BatchNorm2d):
    """Batch norm with one mean, variance, scale and shift for all orientations of a field."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels // TURNS)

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


def turn_fields(pooled: Tensor, angle: Tensor) -> Tensor:
    """RiRoIAlign's second half: shift ``(B, R, bins, bins, C)`` orientations by each box's own angle."""
    steps = torch.arange(TURNS, device=angle.device)
    distance = steps - steps[:, None] - angle[..., None, None] / (math.pi / 4)
    blend = (1 - (torch.remainder(distance + TURNS / 2, TURNS) - TURNS / 2).abs()).relu()
    fields = pooled.flatten(2, 3).unflatten(-1, (TURNS, -1))
    return torch.einsum("brij,brsjf->brsif", blend.to(pooled.dtype), fields).reshape(pooled.shape)
