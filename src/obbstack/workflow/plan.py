"""The plan of a run: every member's resolved settings, and the fingerprint of every step.

Costly results live in ``store/`` under their fingerprint, so an edit never destroys them and going
back reuses them. Cheap results have fixed names and carry their fingerprint as a rule parameter.
"""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from obbstack.config import (
    Checkpoint,
    Config,
    Ensemble,
    Imported,
    Paper,
    Resources,
    SettingError,
    Trained,
    settings_group,
)
from obbstack.errors import InputError, some, suggest
from obbstack.files import parse_yaml, read_text, write_text
from obbstack.imagery.grid import tile_grid
from obbstack.names import RUN_MARKER, RUN_OUTPUTS
from obbstack.presets import SMALL_SAMPLES, architecture, fitted_to_data, with_epochs
from obbstack.settings import Group, Network, Recipe, Tiling
from obbstack.workflow.digests import FORMAT_MODULES, FileDigests, code_digest, digest
from obbstack.workflow.survey import Survey, files_read_with, survey

SCORED = ("val", "test")
LEARNED_VAL = "learned_val"  # val, tiled with its labels for a second training
PLAN = "store/plan.json"
TILES_IN_SHARD = 20_000


@dataclass(frozen=True)
class TrainedPlan:
    model: str
    size: str
    settings: dict[str, Any]  # without the epochs, where `recipe` decides them
    pretrained: bool | Path
    start_from: Path | None
    resources: Resources
    device: str
    basis: dict[str, Any]  # all that the weights depend on
    tiles: dict[str, str]  # fingerprints by split, as are the next two
    detection: dict[str, str]
    merged: dict[str, str]
    tile_counts: dict[str, int]  # at most: those of nodata, or outside an area, are not stored
    trainings: dict[str, str]  # the fingerprint of the weights that detect in each split
    alignments: dict[str, str]  # likewise; empty if the member is not aligned
    deterministic: bool
    checkpoint: Checkpoint | None = None  # for a member that is another's earlier epoch

    def learns_from(self, training: str) -> tuple[str, ...]:
        return ("train",) if training == self.trainings["val"] else ("train", LEARNED_VAL)

    def group(self, kind: type[Group]) -> Group:
        return settings_group(kind, self.settings)

    def recipe(self, tiles: int) -> Recipe:
        """Return how to train, given the number of tiles that an epoch covers."""
        return settings_group(Recipe, with_epochs(self.settings, self.model, self.size, tiles))

    @property
    def network(self) -> Network:
        return self.group(architecture(self.model).network)

    def shards(self, split: str) -> int:
        return -(-max(self.tile_counts[split], 1) // TILES_IN_SHARD)


@dataclass(frozen=True)
class ImportedPlan:
    source: Imported
    merged: dict[str, str]


@dataclass(frozen=True)
class Plan:
    data: Survey
    resolution: float | None
    ensemble: Ensemble
    trained: dict[str, TrainedPlan]
    imported: dict[str, ImportedPlan]
    paper: Paper | None
    steps: dict[str, str] = field(default_factory=dict)  # fingerprints of the last rules

    @property
    def members(self) -> list[str]:
        return sorted([*self.trained, *self.imported])

    @property
    def baselines(self) -> list[str]:
        """The methods that are shown beside the ensemble: those of the OBBStacking paper."""
        return ["nms", "wbf", "obbstacking"] if len(self.members) > 1 else []

    @property
    def rows(self) -> list[str]:
        return [*self.members, *self.baselines, "ensemble"]

    def merged(self, member: str, split: str) -> str:
        return (self.trained.get(member) or self.imported[member]).merged[split]

    def tiling(self, split: str, fingerprint: str) -> Tiling:
        return next(
            member.group(Tiling)
            for member in self.trained.values()
            if member.tiles[split] == fingerprint
        )

    def scenes_file(self, split: str) -> str:
        return f"store/scenes/{split}/{self.data.splits[split].scenes_digest}.json"

    def labels_file(self, split: str) -> list[str]:
        labels = self.data.splits[split].labels_digest
        return [f"store/labels/{split}/{labels}.parquet"] if labels else []

    def tiles_file(self, member: str, split: str) -> str:
        return f"store/tiles/{split}/{self.trained[member].tiles[split]}.parquet"

    def weights_file(self, member: str, split: str = "test") -> str:
        own = self.trained[member]
        owner, name = (
            (own.checkpoint.checkpoint_of, f"epoch-{own.checkpoint.epoch}")
            if own.checkpoint
            else (member, "weights")
        )
        return f"store/weights/{owner}/{own.trainings[split]}/{name}.safetensors"

    @property
    def timed(self) -> list[str]:
        """The members whose speed the paper's table shows."""
        return [
            name for name in self.trained if self.paper and "fps" in self.paper.rows.get(name, ())
        ]

    def backbone_file(self, member: str) -> list[str]:
        own = self.trained[member]
        return (
            [f"store/backbones/{own.network.backbone}.safetensors"]
            if own.pretrained is True
            else []
        )

    def alignment_file(self, member: str, split: str = "test") -> list[str]:
        alignments = self.trained[member].alignments
        return [f"store/alignments/{member}/{alignments[split]}.json"] if alignments else []

    def found_files(self, member: str, split: str) -> list[str]:
        own = self.trained[member]
        return [
            f"store/found/{member}/{split}/{own.detection[split]}/{k}.parquet"
            for k in range(own.shards(split))
        ]


def _plan_trained(
    name: str, member: Trained, config: Config, data: Survey, content: Callable[[Path], str]
) -> TrainedPlan:
    assert data.sizes is not None
    settings = fitted_to_data(member.settings(), member.size, data.sizes)
    tiling = settings_group(Tiling, settings)
    if tiling.overlap >= tiling.tile:
        raise SettingError(
            ("members", name, "overlap"), f"must be under the tile's {tiling.tile} pixels"
        )
    counts = {
        split: sum(count * len(tile_grid(w, h, tiling, zoom)) for w, h, zoom, count in each.shapes)
        for split, each in data.splits.items()
    }
    # Only tiling shows how many tiles remain, so default epochs are here just a lower bound.
    guessed = with_epochs(settings, member.model, member.size, counts["train"])
    undecided = guessed.keys() - settings.keys() if "epochs" not in settings else set()
    groups: list[Any] = [settings_group(group, guessed) for group in member.groups()]
    _, network, recipe, inference, merging = groups
    cutting = [asdict(tiling), asdict(data.radiometry), code_digest("tile_scenes")]
    tiles = {
        split: digest(cutting, each.scenes_digest, each.labels_digest if split == "train" else None)
        for split, each in data.splits.items()
    }
    if config.retrain_with_val:
        tiles[LEARNED_VAL] = digest(tiles["val"], data.splits["val"].labels_digest)
    resources = config.resources.model_copy(update=member.resources.model_dump(exclude_unset=True))
    if recipe.batch % math.lcm(recipe.accumulate, max(resources.gpu, 1)):
        raise SettingError(
            ("members", name, "batch"),
            f"{recipe.batch} cannot be shared among {resources.gpu} GPUs",
        )
    if not all(1 <= epoch <= recipe.epochs for epoch in recipe.keep_epochs):
        raise SettingError(
            ("members", name, "keep_epochs"), f"each must be from 1 to {recipe.epochs}"
        )
    # Earlier weights replace the backbone's, and only a teacher needs those of a ReDet.
    unused = member.start_from is not None or (member.model == "redet" and not recipe.distil_epochs)
    pretrained = False if unused else member.pretrained
    module = architecture(member.model).detector.split(":")[0]
    basis = {"model": member.model, **asdict(tiling), **asdict(network), **asdict(recipe)} | {
        "pretrained": content(pretrained) if isinstance(pretrained, Path) else pretrained,
        "start_from": member.start_from and content(member.start_from),
        "training data": tiles["train"],
        "code": code_digest("train_member", [module]),
    }
    if undecided:
        basis = {key: basis[key] for key in basis if key not in undecided}
        basis["samples"] = SMALL_SAMPLES
    detecting = [asdict(inference), code_digest("detect_tiles")]
    if recipe.patience:  # then val, and all that scores it, decide the weights
        basis["val data"] = digest(
            tiles["val"], data.splits["val"].labels_digest, detecting, asdict(merging)
        )
    trainings = {
        "val": digest(basis),
        "test": digest(basis, tiles[LEARNED_VAL]) if config.retrain_with_val else digest(basis),
    }
    detection = {split: digest(trainings[split], detecting, tiles[split]) for split in SCORED}
    aligning = [detecting, code_digest("align_member")]
    alignments = {
        split: digest(trainings[split], aligning) for split in SCORED if merging.align_to_labels
    }
    merged = {
        split: digest(
            detection[split], alignments.get(split), asdict(merging), code_digest("merge_tiles")
        )
        for split in SCORED
    }
    device = (
        "cuda"
        if config.device == "auto" and config.require_gpu and resources.gpu
        else config.device
    )
    resolved = {
        key.name: getattr(group, key.name)
        for group in groups
        for key in fields(group)
        if key.name not in undecided
    }
    return TrainedPlan(
        member.model, member.size, resolved, pretrained, member.start_from, resources, device,
        basis, tiles, detection, merged, counts, trainings, alignments, config.deterministic,
    )  # fmt: skip


def _plan_checkpoint(member: Checkpoint, parent: TrainedPlan) -> TrainedPlan:
    detection, merged, alignments = (
        {split: digest(fingerprint, member.epoch) for split, fingerprint in each.items()}
        for each in (parent.detection, parent.merged, parent.alignments)
    )
    return replace(
        parent, detection=detection, merged=merged, alignments=alignments, checkpoint=member
    )


def _plan_imported(
    name: str, member: Imported, data: Survey, content: Callable[[Path], str]
) -> ImportedPlan:
    reading = member.model_dump(exclude={"detections", "trained_on", "scenes"})
    lists = [path and content(path) for path in (member.trained_on, member.scenes)]
    code, merged = code_digest("import_member", FORMAT_MODULES), {}
    for split, path in member.detections.items():
        merged[str(split)] = digest(
            reading, lists, code, content(path), data.splits[split].scenes_digest, data.classes
        )
        if not (passed := data.folder / f"imported-{merged[split]}").exists():
            from obbstack.workflow.importing import import_member  # imports numba

            import_member(name, member, split, data)
            passed.touch()
    return ImportedPlan(member, merged)


def _later_steps(plan: Plan, paper: object) -> dict[str, str]:
    splits, ensemble = plan.data.splits, plan.ensemble
    found = {split: {name: plan.merged(name, split) for name in plan.members} for split in SCORED}
    method = ensemble.model_dump(include={"method", "iou", "weights"})
    fit = digest(
        found["val"],
        splits["val"].labels_digest,
        plan.data.classes,
        method,
        code_digest("fit_ensemble"),
    )
    fuse = digest(fit, found["test"], code_digest("fuse_test"))
    evaluate = digest(fuse, splits["test"].labels_digest, paper, code_digest("evaluate_run"))
    return {
        "fit_ensemble": fit,
        "fuse_test": fuse,
        "evaluate_run": evaluate,
        "export_submissions": digest(fuse, code_digest("export_submissions", FORMAT_MODULES)),
        "bundle_run": digest(
            fit,
            {name: own.trainings["test"] for name, own in plan.trained.items()},
            ensemble.model_dump(),
            plan.resolution,
            code_digest("bundle_run"),
        ),
        "write_report": digest(evaluate, code_digest("write_report")),
    }


def read_scores(paper: Paper) -> dict[str, float]:
    """Read the test server's scores that the user has noted so far."""
    scores = parse_yaml(read_text(paper.scores), paper.scores) or {} if paper.scores else {}
    if not isinstance(scores, dict) or not all(
        isinstance(x, int | float) and 0 <= x <= 100 for x in scores.values()
    ):
        raise InputError(f"{paper.scores}: expected lines like `wbf: 80.89`")
    if unknown := [str(name) for name in scores if name not in paper.rows]:
        raise InputError(
            f"{paper.scores}: the table has no row '{unknown[0]}'. {suggest(unknown[0], paper.rows)}"
        )
    return {
        name: 100 * x if x <= 1 else x for name, x in scores.items()
    }  # the DOTA server gives fractions


def claim_directory(out: Path) -> None:
    """Mark a run directory, unless a run would overwrite files that are not a run's."""
    if (out / RUN_MARKER).exists():
        return
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, not a folder for a run")
    if clash := [
        name
        for name in RUN_OUTPUTS
        if (out / name).is_file() or ((out / name).is_dir() and os.listdir(out / name))
    ]:
        raise InputError(
            f"{out}: is not an obbstack run, and a run would overwrite its {some(clash)}"
        )
    (out / RUN_MARKER).parent.mkdir(parents=True, exist_ok=True)
    (out / RUN_MARKER).touch()


def make_plan(config: Config, out: Path) -> Plan:
    """Check the data and work out every step. Writes only its own notes, in ``out/store``."""
    claim_directory(out)
    digests = FileDigests(out / "store/surveys/files.json")

    def content(path: Path) -> str:
        files = digests(
            files_read_with(path) if path.is_dir() or path.suffix == ".shp" else [str(path)]
        )
        return digest(
            [
                (os.path.relpath(file, path) if path.is_dir() else "", each)
                for file, each in files.items()
            ]
        )

    members = dict(sorted(config.members.items()))
    needs_training = any(isinstance(member, Trained) for member in members.values())
    data = survey(config.dataset, needs_training, out / "store", digests)
    trained = {
        name: _plan_trained(name, m, config, data, content)
        for name, m in members.items()
        if isinstance(m, Trained)
    }
    imported = {
        name: _plan_imported(name, m, data, content)
        for name, m in members.items()
        if isinstance(m, Imported)
    }
    trained |= {
        name: _plan_checkpoint(m, trained[m.checkpoint_of])
        for name, m in members.items()
        if isinstance(m, Checkpoint)
    }
    plan = Plan(data, config.dataset.resolution, config.ensemble, trained, imported, config.paper)
    paper = config.paper and [
        config.paper.model_dump(exclude={"scores"}),
        read_scores(config.paper),
    ]
    plan.steps.update(_later_steps(plan, paper))
    return plan


def save_plan(plan: Plan, out: Path) -> None:
    write_text(out / PLAN, TypeAdapter(Plan).dump_json(plan, indent=1).decode())


def load_plan(out: Path) -> Plan:
    return TypeAdapter(Plan).validate_json(read_text(out / PLAN))
