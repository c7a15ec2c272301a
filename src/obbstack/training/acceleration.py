"""CUDA graphs and compilation, each used only where it repays its cost."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from obbstack.detectors.lookup import uses_triton

# A job of so many pixels wins back, even on the fastest GPUs, the minutes that compiling takes.
PIXELS_TO_COMPILE = {"training": 6e10, "inference": 3e11}
Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


def can_replay(model: nn.Module, device: torch.device) -> bool:
    repeatable = torch.are_deterministic_algorithms_enabled()  # some such kernels wait for the host
    return device.type == "cuda" and getattr(model, "static", False) and not repeatable


def worth_compiling(model: nn.Module, device: torch.device, work: str, pixels: float) -> bool:
    enough = pixels >= PIXELS_TO_COMPILE[work]
    return enough and can_replay(model, device) and uses_triton(device)


def compiled(function: Function) -> Function:
    """Compile for one shape. torch keeps the result on disk for later jobs."""
    return torch.compile(function, dynamic=False)  # type: ignore[return-value]


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any


class Replay(Generic[Result]):
    """Calls a function of tensors as one CUDA graph for each shape, and not kernel by kernel.

    Every call runs the function's kernels exactly once. The next call overwrites its result.
    """

    def __init__(self, function: Callable[..., Result], device: torch.device) -> None:
        self.function, self.device, self.stream = function, device, torch.cuda.Stream(device)
        self.seen: set[tuple[torch.Size, ...]] = set()
        self.recordings: dict[tuple[torch.Size, ...], _Recording] = {}

    def _rehearse(self, inputs: tuple[Tensor, ...]) -> Result:
        """Libraries set themselves up at a shape's first call, which cannot be recorded."""
        torch.cuda.synchronize(self.device)
        self.recordings.clear()  # or their memory and this call's would be needed at once
        torch.cuda.empty_cache()
        with torch.cuda.stream(self.stream):
            result = self.function(*(x.to(self.device) for x in inputs))
        torch.cuda.synchronize(self.device)
        return result

    def _record(self, inputs: tuple[Tensor, ...]) -> _Recording:
        graph, slots = torch.cuda.CUDAGraph(), [x.to(self.device, copy=True) for x in inputs]
        pool = next((each.graph.pool() for each in self.recordings.values()), None)
        # "thread_local" lets the loader's thread go on pinning memory meanwhile.
        with torch.cuda.graph(graph, pool, self.stream, "thread_local"):
            return _Recording(graph, slots, self.function(*slots))

    def __call__(self, *inputs: Tensor) -> Result:
        shapes = tuple(x.shape for x in inputs)
        if shapes not in self.seen:
            self.seen.add(shapes)
            return self._rehearse(inputs)
        if shapes not in self.recordings:
            self.recordings[shapes] = self._record(inputs)
        graph, slots, result = self.recordings[shapes]
        for slot, x in zip(slots, inputs, strict=True):
            slot.copy_(x, non_blocking=True)
        graph.replay()
        return result
