"""Choosing a device and a precision."""

import ctypes
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from obbstack.errors import ObbstackError


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware does bfloat16 itself; emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu._is_avx512_bf16_supported())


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
def hold_gpu(names: list[str], locks: Path) -> Iterator[int]:
    """Wait for one of the named GPUs that no other job of this user holds; yield its position."""
    from filelock import FileLock, Timeout  # installed with torch

    locks.mkdir(exist_ok=True)
    while True:
        for position, name in enumerate(names):
            try:
                held = FileLock(locks / f"{name}.lock").acquire(timeout=0)
            except Timeout:
                continue
            with held:
                yield position
                return
        time.sleep(1)


@contextmanager
def claim_device(choice: str, threads: int) -> Iterator[torch.device]:
    """Yield the device for ``auto``, ``cuda`` or ``cpu``, keeping other jobs off a chosen GPU."""
    torch.set_num_threads(threads)
    if choice == "cpu" or not torch.cuda.is_available():
        if choice == "cuda":
            raise ObbstackError("the device is set to cuda, but this job sees no GPU")
        keep_freed_memory()
        yield torch.device("cpu")
        return
    names = [
        str(torch.cuda.get_device_properties(k).uuid) for k in range(torch.cuda.device_count())
    ]
    with hold_gpu(names, Path(tempfile.gettempdir(), f"obbstack-gpus-{os.getuid()}")) as position:
        torch.cuda.set_device(position)
        yield torch.device("cuda", position)
