"""A split's scenes on disk. Paths are relative, so that moving the data changes no fingerprint."""

import os
from collections.abc import Mapping
from pathlib import Path

from obbstack.files import read_json, write_json
from obbstack.imagery.scenes import Scene


def write_scenes(scenes: Mapping[str, Scene], root: Path, file: Path) -> dict[str, list[object]]:
    skip = len(os.path.join(root, ""))
    rows: dict[str, list[object]] = {
        name: [str(scene.path)[skip:], scene.zoom, scene.area, scene.part_of]
        for name, scene in scenes.items()
    }
    write_json(file, rows)
    return rows


def read_scenes(file: Path, root: Path) -> dict[str, Scene]:
    return {name: Scene(root / path, *rest) for name, (path, *rest) in read_json(file).items()}


def image_paths(scenes: Mapping[str, Scene]) -> dict[str, Path]:
    """The scenes' images under their own names."""
    return {scene.part_of or name: scene.path for name, scene in scenes.items() if scene.has_image}
