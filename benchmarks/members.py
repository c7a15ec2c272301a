"""Images a second for every model, in training and inference, beside its layers alone.

A GPU gets the paper sizes, compiled, and a CPU the small ones. Weights are random. It needs torch,
timm and numpy. Where numba is missing, `bare_nms.py` stands in for the last NMS.
"""

import argparse
import gc
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from itertools import product
from pathlib import Path
from statistics import median

import bare_checkout
import torch
from member_work import Case, Work

from obbstack.detectors.lookup import HAS_TRITON
from obbstack.presets import MODELS
from obbstack.training.devices import describe_hardware, keep_freed_memory

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
GIGABYTES_A_CASE = 7
SPAWN = multiprocessing.get_context("spawn")
_prepared: dict = {}  # what a worker process keeps between `prepare` and `measure`


def settle() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def rates(works: list[Work], seconds: float, turns: int | None) -> list[dict]:
    """Return images a second in the middle one of some spells, and the peak megabytes on a GPU.

    Several works take short turns, so that a machine whose speed drifts treats them alike.
    """
    turns = turns or (9 if len(works) > 1 else 3)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    repeats, spells = [], [[] for _ in works]
    for call, _ in works:
        call()
        if ON_GPU:
            call()  # this one records the CUDA graph
        started = settle()
        call()
        repeats.append(max(1, round(seconds / turns / (settle() - started))))
    for _ in range(turns):
        for (call, images), calls, own in zip(works, repeats, spells, strict=True):
            started = settle()
            for _ in range(calls):
                call()
            own.append(calls * images / (settle() - started))
    megabytes = torch.cuda.max_memory_allocated() / 2**20 if ON_GPU else None
    return [{"images_per_s": median(own), "megabytes": megabytes} for own in spells]


def profile(work: Work, file: Path) -> None:
    with torch.profiler.profile() as profiler:
        work[0]()
        settle()
    clock = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, clock))
    lines = (f"{getattr(e, clock) / work[1]:10.1f} {e.count:6} {e.key[:160]}\n" for e in events)
    file.write_text("microseconds an image, calls, kernel\n" + "".join(lines))


def rivals(case: Case, mode: str, args: argparse.Namespace) -> dict[str, Callable[[], Work]]:
    found = {}
    if case.model == "bbavectors" and (ON_GPU or args.peers):
        found["plain: float32, eager, dense heads"] = getattr(case, f"{mode}_plain")
    if args.peers:
        from member_peers import peers

        found |= peers(case, mode)
    return found


def time_peer(name: str, model: str, mode: str, args: argparse.Namespace) -> dict:
    if not _prepared:
        prepare(model, mode, args)
    release()
    torch.backends.cudnn.benchmark = True
    # cuDNN would keep the untried algorithms of earlier calls. This flag means nothing in
    # bfloat16, but is part of the key under which they are kept.
    torch.backends.cudnn.allow_tf32 = "bfloat16" not in name
    ours = torch.cuda.memory_allocated() / 2**20 if ON_GPU else 0
    with redirect_stdout(sys.stderr):
        work = rivals(_prepared["case"], mode, args)[name]()
        if ON_GPU:
            work[0]()  # cuDNN tries its algorithms, in memory that should not count
        (timed,) = rates([work], args.seconds, args.turns)
    return timed | {"megabytes": timed["megabytes"] and timed["megabytes"] - ours}


def apart(function: Callable, *arguments: object) -> object:
    """Call in a new process: one that exhausts the host's memory is killed, and cannot recover."""
    with ProcessPoolExecutor(1, SPAWN) as worker:
        return worker.submit(function, *arguments).result()


def attempt(function: Callable, *arguments: object) -> object:
    """A peer that runs out of memory, say, must not cost the other figures."""
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc()
        return None


def prepare(model: str, mode: str, args: argparse.Namespace) -> None:
    """Compile, which takes minutes and little of the GPU, so several cases do it at once."""
    keep_freed_memory()
    multiprocessing.set_start_method("fork", force=True)  # for the loader, as in a rule
    case, started = Case(model, args.size, args.tile, args.compile, DEVICE), time.perf_counter()
    for name in (mode, f"{mode}_dense") if args.compile else ():
        getattr(case, name)()[0]()
        print(f"{model} {name}: compiled at {settle() - started:.0f} s", file=sys.stderr)
        release()
    _prepared["case"] = case
    for name, make in rivals(case, mode, args).items():
        if name.endswith(", compiled"):
            with redirect_stdout(sys.stderr):
                rates([make()], 0, 1)
            release()


def measure(model: str, mode: str, args: argparse.Namespace) -> dict:
    case, seconds = _prepared["case"], args.seconds
    row = {"model": model, "mode": mode, "size": args.size, "tile": case.tiles.tile}
    row |= {
        "backbone": case.detector.network.backbone,
        "compiled": args.compile,
        "numba": bare_checkout.HAS_NUMBA,
        **describe_hardware(DEVICE),
    }
    prefixes = {mode: "", f"{mode}_dense": "dense_"}
    # A GPU's peak memory must be that of one work alone.
    for names in [[name] for name in prefixes] if ON_GPU else [list(prefixes)]:
        works = [getattr(case, name)() for name in names]
        for k, timed in enumerate(rates(works, seconds, args.turns)):
            row |= {prefixes[names[k]] + key: value for key, value in timed.items()}
            if args.profile:
                profile(works[k], args.profile / f"{model}-{names[k]}.txt")
        del works
        release()
    if mode == "infer":
        call, images = case.infer()
        row["boxes_per_image"] = round(len(call().score) / images)
    if args.fed:
        import member_feeding

        images = round(2 * seconds * row["images_per_s"])
        row["fed_images_per_s"] = attempt(getattr(member_feeding, mode), case, images)
    call = (time_peer,) if ON_GPU else (apart, time_peer)
    timed = {name: attempt(*call, name, model, mode, args) for name in rivals(case, mode, args)}
    release()  # a peer may have filled the GPU, and the next case starts before we exit
    return row | {"peers": {name: peer for name, peer in timed.items() if peer}}


def describe(row: dict) -> str:
    def memory(entry: dict) -> str:
        return f"  {entry['megabytes']:6.0f} MB" if entry["megabytes"] else ""

    speed, dense = row["images_per_s"], row["dense_images_per_s"]
    line = f"{row['model']:<16}{row['mode']:<6}{speed:8.2f}/s{memory(row)}"
    line += f"  {speed / dense:4.0%} of its layers alone ({dense:.2f}/s)"
    if fed := row.get("fed_images_per_s"):
        line += f"  {fed / speed:4.0%} from files"
    for name, peer in row["peers"].items():
        line += f"\n{peer['images_per_s']:30.2f}/s{memory(peer)}"
        line += f"  we are {speed / peer['images_per_s']:.1f}x {name}"
    return line


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--modes", nargs="+", choices=["train", "infer"], default=["train", "infer"]
    )
    parser.add_argument("--size", choices=["paper", "small"])
    parser.add_argument("--tile", type=int)
    parser.add_argument(
        "--seconds", type=float, default=1.5 if ON_GPU else 6, help="for each figure"
    )
    parser.add_argument("--turns", type=int, help="the spells that those seconds are cut into")
    parser.add_argument("--no-compile", action="store_true", help="time what short jobs get")
    parser.add_argument("--peers", action="store_true", help="needs oriented-det and ultralytics")
    parser.add_argument("--fed", action="store_true", help="also time from tile files on disk")
    parser.add_argument("--profile", type=Path, metavar="FOLDER", help="list the kernels there")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    args.size = args.size or ("paper" if ON_GPU or args.peers else "small")
    args.tile = args.tile or (512 if args.size == "paper" and not ON_GPU else None)
    args.compile = ON_GPU and HAS_TRITON and not args.no_compile
    return args


def main() -> None:
    args, rows, at_once = options(), [], 1
    cases = list(product(args.models, args.modes))
    if ON_GPU:
        room = int(torch.cuda.mem_get_info()[0] / 2**30 / GIGABYTES_A_CASE)
        at_once = max(1, min(room, len(os.sched_getaffinity(0))))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")
    if not bare_checkout.HAS_NUMBA:
        print("numba is missing, so a slightly slower last NMS stands in", file=sys.stderr)
    for first in range(0, len(cases), at_once):
        with ExitStack() as stack:
            wave = {
                case: stack.enter_context(ProcessPoolExecutor(1, SPAWN))
                for case in cases[first : first + at_once]
            }
            for ready in [worker.submit(prepare, *case, args) for case, worker in wave.items()]:
                attempt(ready.result)
            for case, worker in wave.items():  # one at a time, with the device to itself
                if row := attempt(worker.submit(measure, *case, args).result):
                    rows.append(row)
                    print(describe(row), file=sys.stderr if args.json else sys.stdout, flush=True)
                worker.shutdown(wait=False)
    if args.json:
        print(json.dumps(rows, indent=1))
    sys.exit(len(rows) < len(cases))


if __name__ == "__main__":
    main()
