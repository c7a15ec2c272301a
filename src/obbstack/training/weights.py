"""Building a detector from its settings, and saving one as safetensors with those settings inside."""

import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from obbstack.detectors.base import Detector
from obbstack.errors import InputError
from obbstack.files import replacing
from obbstack.presets import architecture
from obbstack.progress import log
from obbstack.settings import Network

VERSION = 1


def build(
    model: str, network: Network, classes: int, backbone_weights: Path | None = None
) -> Detector:
    module, name = architecture(model).detector.split(":")
    detector: Detector = getattr(import_module(module), name)(network, classes, backbone_weights)
    return detector


def save_weights(
    detector: Detector, model: str, network: Network, classes: tuple[str, ...], path: Path
) -> None:
    about = {"version": VERSION, "model": model, "network": asdict(network), "classes": classes}
    tensors = {name: value.cpu().contiguous() for name, value in detector.state_dict().items()}
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, {"obbstack": json.dumps(about)}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError):
        raise InputError(f"{path}: not a weights file in the safetensors format") from None


def read_description(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            about: dict[str, Any] = json.loads(file.metadata()["obbstack"])
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        raise InputError(f"{path}: not a weights file that obbstack wrote") from None
    if about["version"] > VERSION:
        raise InputError(f"{path}: written by a newer obbstack; upgrade to read it")
    return about


def load_weights(path: Path) -> tuple[Detector, tuple[str, ...]]:
    """Return the detector and its classes."""
    about = read_description(path)
    network = architecture(about["model"]).network(**about["network"])
    detector = build(about["model"], network, len(about["classes"]))
    detector.load_state_dict(read_tensors(path))
    return detector.eval(), tuple(about["classes"])


def start_from(detector: Detector, classes: tuple[str, ...], path: Path) -> None:
    """Copy an earlier run's weights. Classes match by name, and new ones start afresh."""
    theirs = read_tensors(path)
    if detector.take_published(theirs, str(path)):
        log.info("started from the published weights in %s", path)
        return
    own, earlier = detector.state_dict(), read_description(path)["classes"]
    by_class = detector.class_rows()
    for name, value in own.items():
        if name not in theirs or (name not in by_class and theirs[name].shape != value.shape):
            raise InputError(f"{path}: is another network than this member's ({name} differs)")
        if name not in by_class:
            value.copy_(theirs[name])
            continue
        rows = by_class[name]
        for k, label in enumerate(classes):
            if label in earlier:
                value[k * rows :][:rows] = theirs[name][earlier.index(label) * rows :][:rows]
        value[len(classes) * rows :] = theirs[name][len(earlier) * rows :]  # the background
    log.info(
        "started from %s; new classes: %s",
        path,
        ", ".join(c for c in classes if c not in earlier) or "none",
    )
