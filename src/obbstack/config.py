"""The config's keys, their defaults and their checks."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from obbstack.benchmarks import BENCHMARKS, locate
from obbstack.errors import InputError, suggest
from obbstack.presets import architecture, preset
from obbstack.settings import Group, Inference, Merging, Recipe, Tiling, group_of

Keys = tuple[str | int, ...]


class SettingError(InputError):
    """A fault at a path of keys, which `explained` turns into a file and line."""

    def __init__(self, keys: Keys, cause: str) -> None:
        super().__init__(f"{'.'.join(map(str, keys))}: {cause}" if keys else cause)
        self.keys = keys


def _existing(path: Path, info: ValidationInfo) -> Path:
    path = Path((info.context or {}).get("base", "."), path.expanduser()).resolve()
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    return path


def _listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


Existing = Annotated[Path, AfterValidator(_existing)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Split = Literal["train", "val", "test"]
PerSplit = Annotated[
    dict[
        Literal["train", "val", "test", "all"],
        Annotated[tuple[Existing, ...], BeforeValidator(_listed)],
    ],
    BeforeValidator(lambda value: value if isinstance(value, dict) else {"all": value}),
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        for key in (
            value if isinstance(value, dict) and cls.model_config["extra"] == "forbid" else ()
        ):
            if key not in cls.model_fields:
                raise SettingError((key,), f"unknown key. {suggest(str(key), cls.model_fields)}")
        return value


class Reading(Section):
    format: str | None = Field(
        default=None, description="The files' format, if it is not to be found from them."
    )
    names: Names | None = Field(
        default=None, description="Class names in order, for formats that number them."
    )
    aliases: dict[str, str] = Field(default={}, description="Class renames, as `old: new`.")
    image_size: tuple[int, int] | None = Field(
        default=None, description="Width and height, for YOLO text without images."
    )
    class_column: str | None = Field(
        default=None, description="The class column of a map layer or table."
    )
    layer: str | None = Field(default=None, description="The layer, in a file that has several.")


class Dataset(Reading):
    benchmark: (
        Literal["dota-1.0", "dota-1.5", "dota-2.0", "hrsc2016", "fair1m", "dior-r"] | None
    ) = Field(default=None, description="A public data set, read from `root` as it was downloaded.")
    root: Existing | None = Field(default=None, description="Where the benchmark was unpacked.")
    partial: bool = Field(
        default=False, description="Accept other numbers of scenes than the official ones."
    )
    images: PerSplit = Field(
        default={}, description="A folder or image, a list of them, or such for each split."
    )
    labels: PerSplit = Field(description="A file or folder of labels in any format, likewise.")
    splits: dict[Split, Existing] = Field(
        default={}, description="A file of scene names for each split."
    )
    classes: Names | None = Field(
        default=None, description="All classes; a label of another is then an error."
    )
    ignore_classes: Names = Field(default=(), description="Classes whose labels are left out.")
    area: Existing | None = Field(
        default=None, description="A map layer of the ground that was labelled."
    )
    bands: tuple[Annotated[int, Field(ge=1)], ...] | None = Field(
        default=None, description="One band, or the three for red, green and blue."
    )
    resolution: float | None = Field(
        default=None, gt=0, description="Metres a pixel, to which all scenes are resampled."
    )
    count_difficult: bool = Field(
        default=False, description="Score difficult objects like any other, as DOTA 1.5 does."
    )
    split_seed: int = Field(default=0, ge=0, description="Seeds the splits that are not given.")

    @model_validator(mode="before")
    @classmethod
    def _locate_benchmark(cls, value: Any, info: ValidationInfo) -> Any:
        name = value.get("benchmark") if isinstance(value, dict) else None
        if not isinstance(name, str) or name not in BENCHMARKS or "labels" in value:
            return value
        if not isinstance(value.get("root"), str):
            raise SettingError(("root",), "give the folder in which the benchmark was unpacked")
        try:
            return locate(name, _existing(Path(value["root"]), info)) | value
        except ValueError as error:
            raise SettingError(("root",), str(error)) from None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.bands is not None and len(self.bands) not in (1, 3):
            raise SettingError(("bands",), "give one band or three")
        return self


class Resources(Section):
    gpu: int = Field(
        default=1,
        ge=0,
        le=16,
        description="GPUs that training asks for; it runs a process on each. Detection asks for one.",
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        description="By default 8 on a cluster, else an equal share of the cores.",
    )
    mem_mb: int | None = Field(
        default=None, ge=100, description="Memory; each retry asks for as much again."
    )
    runtime: int | None = Field(
        default=None, ge=1, description="Minutes that one attempt at training may take."
    )


class Imported(Reading):
    detections: dict[str, Existing] = Field(
        description="A file, folder or zip for val and for test."
    )
    tiles: Literal["auto", "keep"] = Field(
        default="auto", description="`keep` leaves names like `P1__1024__0___0` unmerged."
    )
    trained_on: Existing | None = Field(
        default=None, description="A file of the scenes that it learned from."
    )
    scenes: Existing | None = Field(
        default=None, description="A file of the scenes that it was run on, if not all."
    )


class Trained(Section):
    """Other keys are the settings of `obbstack.settings`."""

    model_config = ConfigDict(extra="allow")
    model: str = Field(description="A built-in model, or `module:Class` for your own.")
    size: Literal["paper", "small"] = Field(
        default="paper", description="`small` is for CPUs and quick trials."
    )
    pretrained: bool | Existing = Field(
        default=True,
        union_mode="left_to_right",
        description="Fetch the backbone's weights by name, or not, or from this safetensors file.",
    )
    start_from: Existing | None = Field(
        default=None,
        description="An earlier run's weights file, whose classes may differ; or ReDet's published backbone.",
    )
    resources: Resources = Field(
        default=Resources(), description="Overrides the top-level `resources`."
    )

    def groups(self) -> tuple[type[Any], ...]:
        return Tiling, architecture(self.model).network, Recipe, Inference, Merging

    def settings(self) -> dict[str, Any]:
        """The size's preset with this member's own keys, before anything follows from the data."""
        chosen = dict(self.model_extra or {})
        chosen |= {key: _listed(chosen[key]) for key in ("scales", "keep_epochs") if key in chosen}
        return preset(self.model, self.size, chosen | {"pretrained": self.pretrained})

    @model_validator(mode="after")
    def _known_settings(self) -> Self:
        try:
            known = [field.name for group in self.groups() for field in fields(group)]
        except InputError as error:
            raise SettingError(("model",), str(error)) from None
        for key in self.model_extra or {}:
            if key not in known:
                raise SettingError(
                    (key,),
                    f"unknown key for {self.model}. {suggest(key, [*known, *Trained.model_fields])}",
                )
        tiling, _, recipe, *_ = (settings_group(group, self.settings()) for group in self.groups())
        if not all(0.01 <= scale <= 8 for scale in tiling.scales):
            raise SettingError(("scales",), "each must be from 0.01 to 8")
        if recipe.batch % recipe.accumulate:
            raise SettingError(("accumulate",), f"must divide the batch of {recipe.batch}")
        if recipe.keep_epochs and recipe.patience:
            raise SettingError(("keep_epochs",), "a training with `patience` may never reach them")
        if recipe.distil_epochs and self.model != "redet":
            raise SettingError(("distil_epochs",), "only redet is distilled")
        return self


class Checkpoint(Section):
    checkpoint_of: str = Field(description="A trained member of this config.")
    epoch: int = Field(description="One of that member's `keep_epochs`.")


def _member(value: Any, info: ValidationInfo) -> Trained | Imported | Checkpoint:
    keys = value if isinstance(value, dict) else ()
    kind = Imported if "detections" in keys else Checkpoint if "checkpoint_of" in keys else Trained
    return kind.model_validate(value, context=info.context)


class Ensemble(Section):
    method: Literal["auto", "nms", "wbf", "calibrated-nms", "obbstacking", "context"] = Field(
        default="auto", description="How members are fused."
    )
    iou: float = Field(
        default=0.5, ge=0, lt=1, description="Clustering threshold of nms, wbf and obbstacking."
    )
    weights: dict[str, Annotated[float, Field(gt=0)]] = Field(
        default={}, description="Member weights for wbf."
    )
    precision: float | None = Field(
        default=None, gt=0, le=1, description="Cut map output for this precision, not the best F1."
    )
    recall: float | None = Field(
        default=None, gt=0, le=1, description="Cut map output for this recall, not the best F1."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.weights and self.method != "wbf":
            raise SettingError(("weights",), "only wbf takes member weights")
        if self.iou != 0.5 and self.method not in ("nms", "wbf", "obbstacking"):
            raise SettingError(("iou",), "only nms, wbf and obbstacking take it")
        if self.precision and self.recall:
            raise SettingError(("recall",), "give precision or recall, not both")
        return self


class Paper(Section):
    title: str = Field(description="Heads the table that ends the run.")
    rows: dict[str, dict[Literal["ap50", "val_ap50", "fps", "w", "p", "g"], float]] = Field(
        description="The published figures, by member or method."
    )
    variant: Literal["voc07", "area"] = Field(
        default="voc07", description="The kind of AP that the paper reports."
    )
    scores: Existing | None = Field(
        default=None, description="A file of `row: AP50` lines from the test server."
    )


class Config(Section):
    dataset: Dataset
    members: dict[str, Annotated[Trained | Imported | Checkpoint, BeforeValidator(_member)]] = (
        Field(min_length=1, max_length=62)
    )
    ensemble: Ensemble = Ensemble()
    paper: Paper | None = None
    retrain_with_val: bool = Field(
        default=False,
        description="For test, train the members again on train and val, and keep the meta-learner.",
    )
    deterministic: bool = Field(
        default=False, description="Use only repeatable GPU kernels, which are slower."
    )
    device: Literal["auto", "cuda", "cpu"] = Field(
        default="auto", description="`auto` takes a GPU where there is one."
    )
    require_gpu: bool = Field(
        default=False,
        description="`auto` means `cuda` in jobs that ask for a GPU. The slurm profile sets this.",
    )
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, member in self.members.items():
            if not re.fullmatch(r"\w[\w.-]{0,63}", name) or name in (
                "ensemble",
                "nms",
                "wbf",
                "obbstacking",
            ):
                raise SettingError(
                    ("members", name),
                    "a name has letters, digits, _ . - and is not a method's or 'ensemble'",
                )
            if isinstance(member, Imported) and set(member.detections) != {"val", "test"}:
                raise SettingError(
                    ("members", name, "detections"), "give val and test, and nothing else"
                )
            if isinstance(member, Checkpoint):
                parent = self.members.get(member.checkpoint_of)
                if not isinstance(parent, Trained):
                    raise SettingError(
                        ("members", name, "checkpoint_of"), "must name a trained member"
                    )
                if member.epoch not in parent.settings().get("keep_epochs", ()):
                    raise SettingError(
                        ("members", name, "epoch"),
                        f"is not in the keep_epochs of {member.checkpoint_of}",
                    )
            if (
                self.retrain_with_val
                and isinstance(member, Trained)
                and member.settings().get("patience")
            ):
                raise SettingError(
                    ("members", name, "patience"), "val cannot stop a training that learns from it"
                )
        for name in self.ensemble.weights:
            if name not in self.members:
                raise SettingError(
                    ("ensemble", "weights", name), f"no such member. {suggest(name, self.members)}"
                )
        return self


def first_fault(error: ValidationError) -> SettingError:
    fault = error.errors()[-1 if "bool" in error.errors()[0]["loc"] else 0]
    keys = tuple(
        key for key in fault["loc"] if key not in ("all", "[key]", 0) and "[" not in str(key)
    )
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, SettingError):
        return SettingError(keys + cause.keys, str(cause).split(": ", 1)[1])
    if fault["type"] == "literal_error" and isinstance(fault["input"], str):
        choices = re.findall(r"[\w-]+", fault["ctx"]["expected"].replace(" or ", " "))
        cause = f"unknown value '{fault['input']}'. {suggest(fault['input'], choices)}"
    elif fault["type"] == "model_type":
        cause = "expected keys and values here"
    return SettingError(keys, str(cause or fault["msg"]))


def settings_group(group: type[Group], settings: Mapping[str, Any]) -> Group:
    """As `group_of`, but with the values checked and converted."""
    try:
        return TypeAdapter(group).validate_python(vars(group_of(group, settings)))
    except ValidationError as error:
        raise first_fault(error) from None
