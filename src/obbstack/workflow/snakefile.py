"""What the Snakefile calls. It is parsed for every job, so nothing here imports torch."""

import logging
import os
import platform
import shlex
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from obbstack.config import SettingError
from obbstack.config_file import explained, parse_config
from obbstack.errors import ObbstackError
from obbstack.files import write_json
from obbstack.progress import show_progress
from obbstack.workflow.plan import PLAN, Plan, TrainedPlan, load_plan, make_plan, save_plan

CLUSTER_THREADS = 8
LIBRARIES = ("obbstack", "torch", "timm", "numpy", "numba", "rasterio", "snakemake")


def _run_directory(workflow: Any) -> Path:
    """The working directory, or the prefix under which another workflow uses this one."""
    return Path(workflow.modifier.path_modifier.prefix or ".").absolute()


def _name_python_plainly() -> None:
    """Snakemake starts jobs in a shell without quoting the interpreter's path, so go through PATH."""
    if shlex.quote(sys.executable) != sys.executable:
        folder, sys.executable = os.path.split(sys.executable)
        os.environ["PATH"] = os.pathsep.join([folder, os.environ.get("PATH", os.defpath)])


def plan_workflow(config: dict[str, Any], workflow: Any) -> Plan:
    """Plan the run, or in a cluster job take the plan as it was when the run began."""
    _name_python_plainly()
    if not workflow.is_main_process and Path(PLAN).exists():
        return load_plan(Path.cwd())
    files = workflow.overwrite_configfiles or workflow.configfiles
    file = Path(files[-1]).absolute() if files else None
    show_progress(logging.INFO)
    try:
        try:
            return make_plan(parse_config(config, file), _run_directory(workflow))
        except SettingError as error:
            raise explained(error, file) from None
    except ObbstackError as error:
        print(
            f"error: {error}" if config else "error: give a config with --configfile",
            file=sys.stderr,
        )
        sys.exit(2)


def record_start(plan: Plan) -> None:
    """Freeze the plan for the jobs, and note what is needed to repeat the run."""
    save_plan(plan, Path.cwd())
    record = {
        "members": {
            name: {"model": own.model, "size": own.size, **own.settings}
            for name, own in plan.trained.items()
        }
        | {
            name: own.source.model_dump(mode="json", exclude_defaults=True)
            for name, own in plan.imported.items()
        },
        "ensemble": plan.ensemble.model_dump(),
        "data": {
            split: {
                key: getattr(each, key)
                for key in ("scenes", "objects", "scenes_digest", "labels_digest")
            }
            for split, each in plan.data.splits.items()
        },
        "radiometry": asdict(plan.data.radiometry),
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in LIBRARIES},
        "platform": platform.platform(),
    }
    write_json(Path("run.json"), record)


def threads_for(member: TrainedPlan, plan: Plan, workflow: Any) -> int:
    """Members train side by side: separate jobs use cores better than threads of one job do."""
    if member.resources.threads:
        return member.resources.threads
    if workflow.non_local_exec or workflow.remote_exec:
        return CLUSTER_THREADS * max(member.resources.gpu, 1)
    return max(
        1,
        int(workflow.resource_settings.cores or 1)
        // sum(not own.checkpoint for own in plan.trained.values()),
    )


def memory_for(member: TrainedPlan, attempt: int) -> int:
    return attempt * (member.resources.mem_mb or (24_000 if member.size == "paper" else 6_000))


def minutes_for(member: TrainedPlan) -> int:
    """A generous guess, capped at the day that many clusters allow; a longer training resumes."""
    tiles = member.tile_counts["train"]
    recipe = member.recipe(tiles)
    samples = tiles * (recipe.epochs + recipe.distil_epochs)
    per_minute = 300 if member.size == "paper" or not member.resources.gpu else 1500
    return member.resources.runtime or min(24 * 60, 30 + int(samples // per_minute))
