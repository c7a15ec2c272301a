"""Reading a whole data set once, so that every fault in it is found before any job starts."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from obbstack.arrays import CORES
from obbstack.benchmarks import SPLITS, check_counts
from obbstack.config import Dataset, Reading, SettingError
from obbstack.errors import InputError, some, suggest
from obbstack.files import read_json, write_text
from obbstack.formats import parquet, yolo
from obbstack.formats.options import Options
from obbstack.formats.reading import DATA_FILE, read
from obbstack.formats.sources import find_images, read_scene_list
from obbstack.formats.writing import write
from obbstack.geometry.rectangles import to_rectangles
from obbstack.imagery.ground import read_ground
from obbstack.imagery.radiometry import measure_radiometry, require_alike
from obbstack.imagery.scenes import Layout, Scene, verify
from obbstack.names import class_key
from obbstack.presets import Sizes
from obbstack.progress import Progress, log
from obbstack.settings import Radiometry
from obbstack.table import Boxes, concatenate
from obbstack.workflow.digests import digest
from obbstack.workflow.scene_lists import read_scenes, write_scenes
from obbstack.workflow.splitting import Splits, make_splits, restricted
from obbstack.workflow.survey import SplitSurvey, Survey, mosaic_sources

NO_IMAGE = Path("/")


def reading_options(reading: Reading, images: Mapping[str, Path]) -> Options:
    return Options(images=images, **{name: getattr(reading, name) for name in Reading.model_fields})


class Sources:
    """The images and labels of each split, or of `all` where the config does not tell them apart."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.folders = {str(key): list(paths) for key, paths in dataset.images.items()}
        first = next(iter(dataset.labels.values()))[0]
        if not self.folders and first.suffix.lower() in DATA_FILE:
            self.folders = yolo.data_folders(first)
        self.images = {key: find_images(*paths) for key, paths in self.folders.items()}
        self.spelling: dict[str, str] = {}  # one for all sources, and train's if it has the class
        by_split = sorted(dataset.labels.items(), key=lambda entry: entry[0] != "train")
        self.labels = {str(key): self._read(key, paths) for key, paths in by_split}

    def images_of(self, key: str) -> dict[str, Path]:
        everything = {
            name: file for images in self.images.values() for name, file in images.items()
        }
        return everything if key == "all" else self.images.get(key, self.images.get("all", {}))

    def labels_of(self, key: str) -> Boxes | None:
        return self.labels.get(key, self.labels.get("all"))

    def _read(self, key: str, paths: Sequence[Path]) -> Boxes:
        dataset = self.dataset
        allowed = dataset.classes and (*dataset.classes, *dataset.ignore_classes)
        options = replace(reading_options(dataset, self.images_of(key)), classes=allowed)
        labels = concatenate([read(path, "labels", options) for path in paths])
        labels = labels.rename(
            classes=[self.spelling.setdefault(class_key(name), name) for name in labels.classes]
        )
        if dataset.count_difficult:
            labels = replace(labels, columns={"difficult": np.zeros(len(labels), bool)})
        return labels.recode(
            classes=[name for name in labels.classes if name not in dataset.ignore_classes]
        )

    def members_of(self, split: str) -> dict[str, str] | None:
        """Return a split's scenes, each with where the config names it, or None if it does not."""
        if (file := self.dataset.splits.get(split)) is not None:  # type: ignore[call-overload]
            return {name: f"{file}, line {line}" for name, line in read_scene_list(file).items()}
        if split in self.images:
            return {name: str(file) for name, file in self.images[split].items()}
        if split in self.labels:
            return dict.fromkeys(self.labels[split].scenes, f"dataset.labels.{split}")
        return None

    def leftover(self, taken: set[str]) -> dict[str, str]:
        """The labelled scenes that no split has."""
        images, labels = self.images.get("all", {}), self.labels.get("all")
        if labels is None or not images:
            raise SettingError(
                ("dataset",), "training needs `images` and `labels`, for all scenes or for train"
            )
        if orphans := sorted(set(labels.scenes) - set(images) - taken):
            log.warning(
                "%d labelled scenes have no image and are left out: %s", len(orphans), some(orphans)
            )
        if labels.listed and (bare := sorted(set(images) - set(labels.scenes) - taken)):
            log.warning("%d images have no label file and are left out: %s", len(bare), some(bare))
        usable = (set(images) & set(labels.scenes) if labels.listed else set(images)) - taken
        if not usable:
            raise InputError(
                f"no image ({some(images, 3)}) has labels ({some(labels.scenes, 3)}) and is left for training"
            )
        return {name: str(images[name]) for name in usable}


def _scenes(
    sources: Sources, split: str, named: Mapping[str, str], needs_images: bool
) -> dict[str, Scene]:
    dataset, images, labels = sources.dataset, sources.images_of(split), sources.labels_of(split)
    labelled = set(labels.scenes if labels is not None else ())
    unlabelled = labelled.isdisjoint(named)
    for name, where in named.items():
        if needs_images and name not in images:
            raise InputError(
                f"{where}: scene '{name}' has no image. {suggest(name, list(images)[:5000])}"
            )
        if (
            (labels is None or labels.listed)
            and name not in labelled
            and not (split == "test" and unlabelled)
        ):
            raise InputError(
                f"{where}: scene '{name}' has no label file; an empty one marks background"
            )
    scenes = {name: Scene(images.get(name, NO_IMAGE)) for name in sorted(named)}
    if dataset.resolution:
        zooms = {
            name: read_ground(scene.path).resolution / dataset.resolution
            for name, scene in scenes.items()
        }
        if wild := [name for name, zoom in zooms.items() if not 0.02 < zoom < 8]:
            raise SettingError(
                ("dataset", "resolution"),
                f"scene {wild[0]} would be resized {zooms[wild[0]]:.3g} times",
            )
        scenes = {
            name: replace(scene, zoom=round(zooms[name], 3)) for name, scene in scenes.items()
        }
    if dataset.area is None or (split == "test" and unlabelled):
        return scenes
    from obbstack.formats.vector import on_images, read_layer

    found = on_images(
        read_layer(dataset.area),
        Options(images={n: s.path for n, s in scenes.items()}),
        dataset.area,
    )
    areas = {name: shapely.union_all(shapely.make_valid(shapes)) for name, _, _, shapes in found}
    return {
        name: replace(scenes[name], area=shapely.to_wkt(area, 2))
        for name, area in areas.items()
        if area.area
    }


def _verified(
    paths: Sequence[Path], contents: Mapping[Path, str], memo: Path
) -> dict[Path, Layout]:
    """Read each image to its end, but only once in the life of a run directory."""
    known = read_json(memo) if memo.exists() else {}
    fresh = [path for path in paths if contents[path] not in known]
    progress = Progress("images checked", len(fresh))
    with ThreadPoolExecutor(min(8, CORES)) as pool:
        try:
            for done, (path, layout) in enumerate(
                zip(fresh, pool.map(verify, fresh), strict=True), 1
            ):
                known[contents[path]] = layout
                progress.update(done)
        finally:
            pool.shutdown(cancel_futures=True)
            write_text(memo, json.dumps(known))
    return {path: Layout(*known[contents[path]]) for path in paths}


def _refuse_leaks(
    splits: Splits, named: Mapping[str, Mapping[str, str]], contents: Mapping[Path, str]
) -> None:
    """Refuse a scene in two splits. Separate folders may reuse a name for another image."""
    seen: dict[tuple[str, str | None], str] = {}
    for split, scenes in splits.items():
        for name, scene in scenes.items():
            if (first := seen.setdefault((name, contents.get(scene.path)), split)) != split:
                raise InputError(
                    f"{named[split][name]}: scene '{name}' is in both {first} and {split}"
                )


def _sizes(labels: Boxes, scenes: Mapping[str, Scene], layouts: Mapping[Path, Layout]) -> Sizes:
    zoom = np.array([scenes[name].zoom for name in labels.scenes])[labels.scene, None]
    long, narrow = (to_rectangles(labels.corners)[:, 2:4] * zoom).T
    side = max(max(layouts[scene.path][:2]) * scene.zoom for scene in scenes.values())
    return Sizes(
        float(np.quantile(narrow, 0.1)),
        float(np.quantile(long, 0.9)),
        float(np.quantile(long, 0.99)),
        side,
    )


def _labels_digest(labels: Boxes) -> str:
    rows = (labels.scene, labels.label, labels.corners, labels.difficult)
    return digest(
        labels.scenes,
        labels.classes,
        [hashlib.sha256(x.tobytes()).hexdigest() for x in rows],
    )


def _split_labels(
    sources: Sources, split: str, source: str, scenes: Mapping[str, Scene]
) -> Boxes | None:
    labels = sources.labels_of(source)
    if labels is None or (
        split == "test" and {s.part_of or n for n, s in scenes.items()}.isdisjoint(labels.scenes)
    ):
        return None
    labels = restricted(labels, scenes, keep_cut=split != "train")
    if labels.difficult.all() and (split != "train" or not len(labels)):
        if split == "test":
            return None
        raise InputError(f"the {split} split holds no labelled object")
    # Only the classes in use, or a new class in test would change what train is fingerprinted by.
    labels = labels.recode(classes=sorted(labels.classes[k] for k in np.unique(labels.label)))
    return replace(labels.take(np.argsort(labels.scene, kind="stable")), listed=True)


def scenes_of(data: Survey, split: str) -> dict[str, Scene]:
    return read_scenes(data.folder / f"{split}.json", data.splits[split].root)


def labels_of(data: Survey, split: str) -> Boxes:
    return parquet.load(data.folder / f"{split}.parquet")


def take_inventory(
    dataset: Dataset, needs_training: bool, files: Mapping[str, str], folder: Path
) -> Survey:
    sources = Sources(dataset)
    named = {split: found for split in SPLITS if (found := sources.members_of(split)) is not None}
    if needs_training and "train" not in named:
        named["train"] = sources.leftover({name for each in named.values() for name in each})
    elif not needs_training:
        if "val" not in named:
            raise SettingError(
                ("dataset",), "say which scenes are val: give `splits.val` or `labels.val`"
            )
        named = {"val": named["val"], "test": named.get("test", {})}
    if dataset.benchmark and not dataset.partial:
        check_counts(dataset.benchmark, {split: len(each) for split, each in named.items() if each})
    splits = {split: _scenes(sources, split, each, needs_training) for split, each in named.items()}
    paths = sorted(
        {scene.path for scenes in splits.values() for scene in scenes.values()} - {NO_IMAGE},
        key=str,
    )
    contents = {
        path: digest(files[str(path)], [files[f] for f in mosaic_sources(str(path))])
        if path.suffix.lower() == ".vrt"
        else files[str(path)]
        for path in paths
    }
    _refuse_leaks(splits, named, contents)
    layouts = _verified(paths, contents, folder.parent / "images.json")
    source = {split: split for split in splits}
    if missing := [split for split in SPLITS[1:] if split not in splits]:
        train, known = splits["train"], sources.labels_of("train")
        assert known is not None
        shapes = {name: layouts[scene.path][:2] for name, scene in train.items()}
        splits |= make_splits(
            train,
            shapes,
            [contents[s.path] for s in train.values()],
            known,
            missing,
            dataset.split_seed,
        )
        source |= dict.fromkeys(missing, "train")

    surveys, classes, sizes, radiometry = {}, set(dataset.classes or ()), None, Radiometry()
    for split in (split for split in SPLITS if split in splits):
        scenes, labels = splits[split], _split_labels(sources, split, source[split], splits[split])
        root = Path(
            os.path.commonpath([os.path.dirname(scene.path) for scene in scenes.values()] or ["/"])
        )
        rows = write_scenes(scenes, root, folder / f"{split}.json")
        if labels is not None:
            write(labels, folder / f"{split}.parquet")
            classes |= set(labels.classes)
        if split == "train" and labels is not None:
            sizes = _sizes(labels, scenes, layouts)
            require_alike(layouts, dataset.bands)
            radiometry = measure_radiometry(
                [scene.path for scene in scenes.values()], dataset.bands
            )
        counted = Counter(
            (*layouts[s.path][:2], s.zoom) for s in scenes.values() if s.path in layouts
        )
        surveys[split] = SplitSurvey(
            root=root,
            scenes=len(scenes),
            objects=0 if labels is None else len(labels),
            scenes_digest=digest(rows, [contents.get(scene.path) for scene in scenes.values()]),
            labels_digest=None if labels is None else _labels_digest(labels),
            shapes=[(*shape, count) for shape, count in counted.items()],
        )
        log.info(
            "%s: %d scenes, %s",
            split,
            len(scenes),
            "no labels" if labels is None else f"{len(labels)} objects",
        )
    return Survey(folder, tuple(sorted(classes)), surveys, radiometry, sizes)
