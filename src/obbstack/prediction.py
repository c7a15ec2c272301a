"""Applying a finished run to new scenes."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from obbstack.ensemble.alignment import aligned
from obbstack.ensemble.cutoffs import for_map
from obbstack.ensemble.model import Model
from obbstack.ensemble.pool import make_pool
from obbstack.errors import InputError, counted
from obbstack.files import read_json
from obbstack.formats import parquet
from obbstack.formats.rows import located
from obbstack.imagery.ground import read_ground
from obbstack.imagery.scenes import Scene
from obbstack.names import BUNDLE_VERSION
from obbstack.progress import log
from obbstack.settings import Inference, Merging, Radiometry, Tiling
from obbstack.table import Boxes, concatenate
from obbstack.training.detection import Member
from obbstack.training.scene_detection import SceneMember, detect_scenes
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
                name: SceneMember(
                    Member(*load_weights(weights[name]), Inference(**own["inference"]), device),
                    Tiling(**own["tiling"]),
                    Merging(**own["merging"]),
                )
                for name, own in settings.items()
            }
            self.alignments = {name: own["alignment"] for name, own in settings.items()}
        self.fingerprint = digest(content, [_stamp(file) for file in weights.values()])

    def _scene(self, path: Path) -> Scene:
        zoom = read_ground(path).resolution / self.resolution if self.resolution else 1.0
        return Scene(path, round(zoom, 3))

    def _fused(self, images: Mapping[str, Path]) -> Iterator[Boxes]:
        """Yield the fused boxes of one group of scenes after another."""
        scenes = {name: self._scene(path) for name, path in images.items()}
        for found in detect_scenes(scenes, list(self.members.values()), self.radiometry):
            members = {
                name: aligned(boxes, self.alignments[name])
                for name, boxes in zip(self.members, found, strict=True)
            }
            pool = make_pool(members, found[0].scenes, self.model.classes)
            yield replace(self.model.fuse(pool), listed=True)

    def predict(
        self, images: Mapping[str, Path], everything: bool = False, resume: Path | None = None
    ) -> Boxes:
        """Detect in each scene. Finished scenes are kept in ``resume``, and not done again.

        Unless ``everything`` is wanted, the result is cut for a map.
        """

        def wanted(fused: Boxes) -> Boxes:
            return fused if everything else for_map(fused, self.cutoffs)

        # A kept scene goes by a key that changes with the image and with the bundle.
        keys = {name: digest(self.fingerprint, name, _stamp(path)) for name, path in images.items()}
        left, parts = {key: name for name, key in keys.items()}, []
        for file in resume.glob("[!.]*.parquet") if resume else ():
            kept = parquet.load(file)
            if current := [key for key in kept.scenes if key in left]:
                parts.append(wanted(kept.recode(current).rename(list(map(left.pop, current)))))
        if parts:
            log.info("%s done earlier", counted(len(images) - len(left), "scene"))
        for fused in self._fused({name: images[name] for name in left.values()}):
            if resume:
                own = [keys[name] for name in fused.scenes]
                parquet.save(fused.rename(own), resume / f"{own[0]}.parquet")
            parts.append(wanted(fused))
        boxes = concatenate(parts)
        return boxes.take(np.argsort(boxes.scene, kind="stable"))
