"""A plan in plain words: what each member will do, and why."""

from pathlib import Path
from typing import Any

from obbstack.files import read_json
from obbstack.names import CHECKPOINT, FINISHED
from obbstack.workflow.plan import PLAN, SCORED, Plan, TrainedPlan

PACKED_BYTES_PER_PIXEL = 2.4  # of colour imagery in the tile store
_OPAQUE = ("training data", "val data", "code", "pretrained", "start_from")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def plain(value: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value

    return [
        f"{key} changed" if key in _OPAQUE else f"{key} {before.get(key)} -> {plain(value)}"
        for key, value in now.items()
        if before.get(key) != plain(value)
    ]


def _member_line(name: str, plan: Plan, earlier: dict[str, Any] | None, out: Path) -> str:
    member, weights = plan.trained[name], out / plan.weights_file(name, "val")
    if member.checkpoint:
        return f"is epoch {member.checkpoint.epoch} of {member.checkpoint.checkpoint_of}"
    if not weights.exists() and not weights.with_name(FINISHED).exists():
        if weights.with_name(CHECKPOINT).exists():
            return "goes on training from its checkpoint"
        changes = _changes(earlier["basis"], member.basis) if earlier else []
        return f"{', '.join(changes)}; trains again" if changes else "not trained yet"
    if weights != out / plan.weights_file(name) and not (out / plan.weights_file(name)).exists():
        return "trains a second time, on train and val"
    changes = _changes(earlier["settings"], member.settings) if earlier else []
    because = f"{', '.join(changes)}; " if changes else ""
    if missing := [
        split
        for split in SCORED
        if not all((out / f).exists() for f in plan.found_files(name, split))
    ]:
        return f"{because}keeps its weights, and detects in {' and '.join(missing)}"
    return (
        f"{because}reuses its detections"
        if not earlier or earlier["merged"] != member.merged
        else "is up to date"
    )


def _tile_bytes(member: TrainedPlan, plan: Plan, split: str) -> float:
    tile, overlap = member.settings["tile"], member.settings["overlap"]

    def covered(side: float) -> float:
        return side if side <= tile else tile * (-(-(side - tile) // (tile - overlap)) + 1)

    return PACKED_BYTES_PER_PIXEL * sum(
        count * covered(w * zoom * scale) * covered(h * zoom * scale)
        for w, h, zoom, count in plan.data.splits[split].shapes
        for scale in member.settings["scales"]
    )


def explain(plan: Plan, out: Path) -> list[str]:
    """Compare the plan with what is on disk and with the plan of the last run."""
    last = read_json(out / PLAN) if (out / PLAN).exists() else {}
    lines, to_cut = [], {}
    for name, member in plan.trained.items():
        lines.append(
            f"member {name}: {_member_line(name, plan, last.get('trained', {}).get(name), out)}"
        )
        for split in plan.data.splits:
            if not (out / plan.tiles_file(name, split)).exists():
                to_cut[plan.tiles_file(name, split)] = (
                    member.tile_counts[split],
                    _tile_bytes(member, plan, split),
                )
    for name, own in plan.imported.items():
        if last.get("imported", {}).get(name, {}).get("merged") != own.merged:
            lines.append(f"member {name}: its files or settings are new; is imported")
    if last:
        changes = _changes(last["ensemble"], plan.ensemble.model_dump())
        changes += [
            f"{split} labels changed"
            for split in SCORED
            if last["data"]["splits"][split]["labels_digest"]
            != plan.data.splits[split].labels_digest
        ]
        changes += [
            f"{name} was removed"
            for name in (*last["trained"], *last["imported"])
            if name not in plan.members
        ]
        if redone := [
            step
            for step, fingerprint in plan.steps.items()
            if last["steps"].get(step) != fingerprint
        ]:
            again = (
                "is fitted again"
                if "fit_ensemble" in redone
                else "keeps its model; what follows it runs again"
            )
            lines.append(f"ensemble: {', '.join(changes) or 'its inputs or code changed'}; {again}")
    if to_cut:
        tiles, size = map(sum, zip(*to_cut.values(), strict=True))
        lines.append(f"tiles: up to {tiles:,} to cut, about {size / 1e9:.2f} GB")
    return lines
