"""The training loop: progress, checkpoints and resuming."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import DataLoader

from obbstack.errors import ObbstackError
from obbstack.files import replacing
from obbstack.progress import Progress, log
from obbstack.settings import Recipe
from obbstack.training.sampling import Batches, Tiles
from obbstack.training.step import Trainer

LOOK_EVERY = 20  # steps between reading the losses, which makes the host wait for the device
CHECKPOINT_SECONDS = 300.0
SHORTEST_EPOCH_SECONDS = 10.0  # quicker epochs are not worth a checkpoint each
Model = TypeVar("Model", bound=torch.nn.Module)
History = list[dict[str, float]]


@contextmanager
def _noting_termination() -> Iterator[threading.Event]:
    """Turn SIGTERM, a scheduler's last warning, into a flag."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    before = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, before)


def _stateful(trainer: Trainer) -> dict[str, Any]:
    return {"model": trainer.model, "average": trainer.average, "optimizer": trainer.optimizer}


def _save(trainer: Trainer, step: int, history: History, path: Path) -> None:
    state = {name: part.state_dict() for name, part in _stateful(trainer).items()}
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(state | {"step": step, "history": history}, file)


def _resume(trainer: Trainer, path: Path) -> tuple[int, History]:
    if not path.exists():
        return 0, []
    state = torch.load(path, trainer.device, weights_only=True)
    for name, part in _stateful(trainer).items():
        part.load_state_dict(state[name])
    log.info("resuming from step %d", state["step"])
    return state["step"], state["history"]


def train(
    model: Model, tiles: Tiles, recipe: Recipe, checkpoint: Path, device: torch.device
) -> tuple[Model, History]:
    """Train, going on from ``checkpoint`` if it exists. Return the model to keep and its losses."""
    batches = Batches(tiles, recipe)
    per_epoch, total = batches.steps_per_epoch, batches.steps_per_epoch * recipe.epochs
    trainer = Trainer(model, recipe, batches.side, per_epoch, device)
    first, history = _resume(trainer, checkpoint)
    log.info(
        "%d tiles, %d labels in them, %d steps of %d samples at %d pixels, on %s",
        *(len(batches.usable), len(tiles.all_objects), total, recipe.batch, batches.side, device),
    )
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = on_gpu
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=range(first * recipe.accumulate, len(batches)),
        num_workers=min(torch.get_num_threads(), 12) if on_gpu else 0,
        pin_memory=on_gpu,
    )
    parts, progress = iter(loader), Progress("step", total, first)
    losses, failures = [], 0
    saved = looked = time.monotonic()
    with _noting_termination() as terminating:
        for done in range(first + 1, total + 1):
            losses.append(trainer.step(done - 1, list(islice(parts, recipe.accumulate))))
            epoch_over, stopping = done % per_epoch == 0, terminating.is_set()
            if done % LOOK_EVERY and not epoch_over and not stopping:
                continue
            recent, now = torch.stack(losses).cpu(), time.monotonic()
            for loss in recent.tolist():
                failures = failures + 1 if math.isnan(loss) else 0
            if failures >= min(LOOK_EVERY, total) or not trainer.is_finite():
                kept = f" The last good checkpoint is {checkpoint}." if checkpoint.exists() else ""
                raise ObbstackError(
                    f"the loss is no longer finite at step {done}; lower learning_rate.{kept}"
                )
            if not math.isnan(mean := recent.nanmean().item()):
                pace = (now - looked) / len(recent)
                history.append({"step": done, "loss": round(mean, 4), "seconds": round(pace, 4)})
            losses, looked = [], now
            progress.update(
                done, f"epoch {math.ceil(done / per_epoch)}/{recipe.epochs}, loss {mean:.3f}"
            )
            due = now - saved >= (SHORTEST_EPOCH_SECONDS if epoch_over else CHECKPOINT_SECONDS)
            if (due or stopping) and not failures:
                _save(trainer, done, history, checkpoint)
                saved = now
            if stopping:
                raise ObbstackError(f"told to stop at step {done}; the same command goes on")
    return cast(Model, trainer.average.eval()), history
