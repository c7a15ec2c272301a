"""Loading the published ReResNet, from a file of the filters that e2cnn expands."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from obbstack.detectors.equivariant import TURNS, GroupConv
from obbstack.errors import InputError

FIRST_FILTER = "conv1.filter"


def _published_names(
    stem: nn.Sequential, stages: nn.ModuleList
) -> Iterator[tuple[nn.Module, str, nn.Module, str]]:
    """Yield each convolution and its norm, both with their names in the published network."""
    yield stem[0], "conv1", stem[1], "bn1"
    for stage, blocks in enumerate(stages, 1):
        for number, block in enumerate(blocks.children()):
            name = f"layer{stage}.{number}"
            path, shortcut = (list(part.children()) for part in block.children())
            for k, (conv, norm) in enumerate(zip(path[::3], path[1::3], strict=True), 1):
                yield conv, f"{name}.conv{k}", norm, f"{name}.bn{k}"
            if shortcut:
                yield shortcut[0], f"{name}.downsample.0", shortcut[1], f"{name}.downsample.1"


def _take_filter(conv: GroupConv, kernel: Tensor) -> bool:
    """Find the parameters that expand to a published filter. Return whether there are any."""
    fields, functions, inputs = conv.weight.shape
    # There a field's orientations lie side by side, and count the other way round.
    kernel = kernel.double().reshape(fields, TURNS, -1, conv.turns, conv.kernel_size**2)
    kernel = kernel[:, -torch.arange(TURNS)][:, :, :, -torch.arange(conv.turns)]
    wanted = kernel.permute(1, 4, 3, 0, 2).flatten(3).flatten(0, 2)
    expansion = conv.expansion.double()
    found = torch.linalg.pinv(expansion) @ wanted
    conv.weight.copy_(
        found.view(-1, fields, inputs // conv.turns)
        .transpose(0, 1)
        .reshape(fields, functions, inputs)
    )
    return bool((expansion @ found - wanted).norm() <= 0.01 * wanted.norm())


@torch.no_grad()
def load_published(
    stem: nn.Sequential, stages: nn.ModuleList, state: Mapping[str, Tensor], source: str
) -> None:
    for conv, name, norm, norm_name in _published_names(stem, stages):
        assert isinstance(conv, GroupConv)
        kernel = state.get(f"{name}.filter")
        own = {
            key: state.get(f"{norm_name}.batch_norm_[{TURNS}].{key}") for key in norm.state_dict()
        }
        if (
            kernel is None
            or kernel.shape != conv.kernel().shape
            or any(x is None for x in own.values())
        ):
            raise InputError(f"{source}: is not a ReResNet of this member's depth ({name} differs)")
        if not _take_filter(conv, kernel):
            raise InputError(f"{source}: the filters of {name} do not turn with their orientations")
        norm.load_state_dict(own)
