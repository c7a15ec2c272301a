"""What the benchmarks share: timing calls and commands, and printing rows."""

import os
import subprocess
import sys
import time
from collections.abc import Callable

OBBSTACK = (sys.executable, "-m", "obbstack")


def best_of(call: Callable[[], object], repeats: int = 3, patience: float = 4.0) -> float:
    """The least wall time of a few calls, which stop once they have used up the patience.

    The first call does not use it up, since its time may be numba's compiling.
    """
    times = []
    while len(times) < repeats and sum(times[1:]) < patience:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def command(*arguments: object, repeats: int = 3) -> tuple[float, float]:
    """Return a command's least wall time, and the peak memory of its largest process in MB."""
    peaks = []

    def run() -> None:
        # A fresh launcher, since a child's peak memory starts from that of its parent.
        launcher = "import resource, subprocess, sys, time; t = time.perf_counter(); "
        launcher += "subprocess.run(sys.argv[1:], check=True, stdout=2); "
        launcher += (
            "print(time.perf_counter() - t, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        done = subprocess.run(
            [sys.executable, "-c", launcher, *map(str, arguments)], capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds, kilobytes = done.stdout.split()
        peaks.append((float(seconds), int(kilobytes) / 1024))

    best_of(run, repeats)
    return min(peaks)


def row(
    name: str, seconds: float, peer: float | None = None, megabytes: float | None = None
) -> None:
    ratio = f"  {peer / seconds:5.1f}x its peer" if peer else ""
    memory = f"  {megabytes:5.0f} MB" if megabytes else ""
    print(f"{name:<46}{seconds:8.3f} s{ratio}{memory}", flush=True)


def cores() -> int:
    return len(os.sched_getaffinity(0))
