"""The training loop: progress, checkpoints and resuming."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from obbstack.errors import ObbstackError
from obbstack.files import replacing
from obbstack.progress import Progress, log
from obbstack.settings import Recipe
from obbstack.training import team
from obbstack.training.acceleration import can_replay, worth_compiling
from obbstack.training.loading import own_parts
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


def _status(history: History, epoch: int, epochs: int) -> str:
    loss = [f"loss {row['loss']:.3f}" for row in history[-1:]]
    scores = [
        f"val AP50 {100 * row['val_ap50']:.1f} after epoch {row['epoch']}"  # maybe long ago
        for row in history
        if "val_ap50" in row
    ]
    return ", ".join([f"epoch {epoch}/{epochs}", *loss, *scores[-1:]])


def train(
    model: Model,
    tiles: Tiles,
    recipe: Recipe,
    checkpoint: Path,
    device: torch.device,
    after_epoch: Callable[[int, Model, History], bool] = lambda *_: False,
) -> tuple[Model, History]:
    """Train, going on from ``checkpoint`` if it exists. Return the model to keep and its losses.

    ``after_epoch`` may end the training by returning true.
    """
    rank, processes = team.place()
    parted = replace(recipe, accumulate=math.lcm(recipe.accumulate, processes))
    batches = Batches(tiles, parted, one_shape=can_replay(model, device))
    per_epoch, total = batches.steps_per_epoch, batches.steps_per_epoch * recipe.epochs
    pixels = total * recipe.batch * batches.side**2 / processes
    long = worth_compiling(model, device, "training", pixels)
    compile_for = batches.least_labels if long else None
    trainer = Trainer(model, recipe, batches.side, per_epoch, device, compile_for)
    first, history = _resume(trainer, checkpoint)
    result = cast(Model, trainer.average)
    progress = Progress("step", total, first)
    losses = []
    failures = 0
    saved = looked = time.monotonic()
    with _noting_termination() as terminating:
        # Said only now, so that whoever has read it can stop the job and keep its progress.
        log.info(
            "%d tiles, %d labels in them, %d steps of %d samples at %d pixels, on %s",
            *(len(batches.usable), len(tiles.all_objects), total, recipe.batch),
            *(batches.side, device),
        )
        if long:
            log.info("compiling, which takes a few minutes unless an earlier job has done it")
        for done, parts in enumerate(own_parts(batches, first, device), first + 1):
            losses.append(trainer.step(done - 1, parts))
            epoch, epoch_over = math.ceil(done / per_epoch), done % per_epoch == 0
            if (
                done % LOOK_EVERY
                and not epoch_over
                and not (terminating.is_set() and processes == 1)
            ):
                continue
            recent, now = torch.stack(losses).cpu(), time.monotonic()
            for loss in recent.tolist():
                failures = failures + 1 if math.isnan(loss) else 0
            if team.anyone(failures >= min(LOOK_EVERY, total) or not trainer.is_finite()):
                kept = f" The last good checkpoint is {checkpoint}." if checkpoint.exists() else ""
                raise ObbstackError(
                    f"the loss is no longer finite at step {done}; lower learning_rate.{kept}"
                )
            if not math.isnan(mean := recent.nanmean().item()):
                history.append(
                    {
                        "step": done,
                        "loss": round(mean, 4),
                        "seconds": round((now - looked) / len(recent), 4),
                    }
                )
            if epoch_over and team.anyone(rank == 0 and after_epoch(epoch, result, history)):
                break
            progress.update(done, _status(history, epoch, recipe.epochs))
            stopping = team.anyone(terminating.is_set())
            due = done < total and now - saved >= (
                SHORTEST_EPOCH_SECONDS if epoch_over else CHECKPOINT_SECONDS
            )
            if (due or stopping) and not failures and rank == 0:
                _save(trainer, done, history, checkpoint)
                saved = now
            if stopping:
                raise ObbstackError(f"told to stop at step {done}; the same command goes on")
            losses, looked = [], time.monotonic()
    return result.eval(), history
