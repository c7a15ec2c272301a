"""`obbstack clean`: finding what a run directory no longer needs."""

from collections.abc import Iterator
from pathlib import Path

from obbstack.errors import InputError
from obbstack.workflow.plan import PLAN, SCORED, Plan, load_plan

STORED = (
    *("scenes/*/*", "labels/*/*", "tiles/*/*", "backbones/*"),
    *("alignments/*/*", "weights/*/*", "found/*/*/*", "surveys/*/"),
)


def _in_use(plan: Plan) -> Iterator[str | Path]:
    yield f"store/surveys/{plan.data.folder.name}"
    for split in plan.data.splits:
        yield from (plan.scenes_file(split), *plan.labels_file(split))
    for name, member in plan.trained.items():
        yield from (plan.tiles_file(name, split) for split in member.tiles)
        yield from plan.backbone_file(name)
        for split in SCORED:
            yield from plan.alignment_file(name, split)
            yield Path(plan.weights_file(name, split)).parent
            yield Path(plan.found_files(name, split)[0]).parent


def unused(out: Path) -> list[Path]:
    """List what is in the directory that the last run's plan does not use."""
    if not (out / PLAN).exists():
        raise InputError(f"{out}: no run has started here")
    plan = load_plan(out)
    used = {
        (out / file).with_suffix("") for file in _in_use(plan)
    }  # an index stands for its pixels
    stored = (path for pattern in STORED for path in out.glob(f"store/{pattern}"))
    return [
        *(path for path in stored if path.with_suffix("") not in used),
        *(path for path in out.glob("members/*") if path.name not in plan.members),
        *(path for path in out.glob("bundle/*.safetensors") if path.stem not in plan.trained),
    ]
