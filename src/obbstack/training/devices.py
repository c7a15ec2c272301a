"""Choosing a device and a precision."""

import ctypes
import itertools
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from obbstack.errors import ObbstackError
from obbstack.progress import log


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware does bfloat16 itself; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


def working_type(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


def describe_hardware(device: torch.device) -> dict[str, object]:
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return {"device": name, "threads": torch.get_num_threads(), "bfloat16": has_bfloat16(device)}


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the kernel and faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, most_mappings = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(most_mappings, 0)


@contextmanager
def hold_gpus(names: list[str], count: int, locks: Path) -> Iterator[list[int]]:
    """Wait for ``count`` of the named GPUs that no other job of this user holds; yield their positions."""
    from filelock import FileLock, Timeout  # installed with torch

    locks.mkdir(exist_ok=True)
    for attempt in itertools.count():
        # All or none, or two jobs could each wait for the other's half.
        with ExitStack() as held:
            free: list[int] = []
            for position, name in enumerate(names):
                with suppress(Timeout):
                    held.enter_context(FileLock(locks / f"{name}.lock").acquire(timeout=0))
                    free.append(position)
                if len(free) == count:
                    yield free
                    return
        if not attempt:
            log.info("waiting for a free GPU")
        time.sleep(1 + os.getpid() % 7 / 10)


@contextmanager
def claim_devices(
    choice: str, threads: int, count: int = 1, deterministic: bool = False
) -> Iterator[list[torch.device]]:
    """Yield devices for ``auto``, ``cuda`` or ``cpu``, keeping other jobs off the chosen GPUs."""
    torch.set_num_threads(threads)
    if choice == "cpu" or not torch.cuda.is_available():
        if choice == "cuda":
            raise ObbstackError("the device is set to cuda, but this job sees no GPU")
        keep_freed_memory()
        yield [torch.device("cpu")] * count
        return
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    names = [
        str(torch.cuda.get_device_properties(k).uuid) for k in range(torch.cuda.device_count())
    ]
    if len(names) < count:
        raise ObbstackError(f"this member asks for {count} GPUs, but the job sees {len(names)}")
    with hold_gpus(
        names, count, Path(tempfile.gettempdir(), f"obbstack-gpus-{os.getuid()}")
    ) as positions:
        torch.cuda.set_device(positions[0])
        yield [torch.device("cuda", position) for position in positions]
