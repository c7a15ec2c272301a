"""Applying a finished run to new scenes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from obbstack.ensemble.alignment import aligned
from obbstack.ensemble.cutoffs import for_map
from obbstack.ensemble.model import Model
from obbstack.ensemble.pool import make_pool
from obbstack.errors import InputError
from obbstack.files import read_json
from obbstack.formats import parquet
from obbstack.formats.rows import located
from obbstack.imagery.ground import read_ground
from obbstack.imagery.scenes import Scene
from obbstack.names import BUNDLE_VERSION
from obbstack.progress import Progress, log
from obbstack.settings import Inference, Merging, Radiometry, Tiling
from obbstack.table import Boxes, concatenate
from obbstack.training.detection import Member
from obbstack.training.weights import load_weights
from obbstack.workflow.digests import digest


def _stamp(path: Path) -> list[object]:
    status = path.stat()
    return [os.fspath(path.resolve()), status.st_size, status.st_mtime_ns]


class Bundle:
    """A run's members, stretch, meta-learner and thresholds, ready on a device."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        file = next(
            (f for f in (folder / "bundle/bundle.json", folder / "bundle.json") if f.exists()), None
        )
        if file is None:
            raise InputError(
                f"{folder}: is neither a finished run with a trained member nor its bundle folder"
            )
        content = read_json(file)
        with located(str(file)):
            if content["version"] > BUNDLE_VERSION:
                raise InputError(f"{file}: written by a newer obbstack; upgrade to read it")
            self.model, self.cutoffs = Model.from_json(content["model"], file), content["cutoffs"]
            self.resolution = content["resolution"]
            self.radiometry = Radiometry(**content["radiometry"])
            settings = {name: content["members"][name] for name in self.model.members}
            weights = {name: file.with_name(f"{name}.safetensors") for name in settings}
            self.members = {
                name: (
                    Member(*load_weights(weights[name]), Inference(**own["inference"]), device),
                    Tiling(**own["tiling"]),
                    Merging(**own["merging"]),
                )
                for name, own in settings.items()
            }
            self.alignments = {name: own["alignment"] for name, own in settings.items()}
        self.fingerprint = digest(content, [_stamp(file) for file in weights.values()])

    def _detect(self, name: str, path: Path) -> Boxes:
        scene = Scene(
            path,
            round(read_ground(path).resolution / self.resolution, 3) if self.resolution else 1.0,
        )
        found = {
            member: aligned(
                detector.detect_scene(name, scene, tiling, self.radiometry, merging),
                self.alignments[member],
            )
            for member, (detector, tiling, merging) in self.members.items()
        }
        return replace(self.model.fuse(make_pool(found, [name], self.model.classes)), listed=True)

    def predict(
        self, images: Mapping[str, Path], everything: bool = False, resume: Path | None = None
    ) -> Boxes:
        """Detect in each scene. Finished scenes are kept in ``resume``, and not done again.

        Unless ``everything`` is wanted, the result is cut for a map.
        """
        parts, progress = [], Progress("scenes", len(images), every=5)
        for done, (name, path) in enumerate(images.items(), 1):
            kept = resume and resume / f"{digest(self.fingerprint, name, _stamp(path))}.parquet"
            if kept and kept.exists():
                log.info("%s: done earlier", name)
                fused = parquet.load(kept)
            else:
                fused = self._detect(name, path)
                if kept:
                    parquet.save(fused, kept)
            parts.append(fused if everything else for_map(fused, self.cutoffs))
            progress.update(done)
        return concatenate(parts)
