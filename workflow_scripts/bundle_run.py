"""Gather a finished run into one portable folder."""

from pathlib import Path

from obbstack.workflow.bundling import write_bundle
from obbstack.workflow.fusing import load_labels, load_members, load_model
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    plan = job.params.plan
    labels = load_labels(job.input.val_labels, plan.data.classes)
    members = load_members(job.input.val)
    weights = dict(zip(plan.trained, map(Path, job.input.weights), strict=True))
    write_bundle(
        plan, load_model(job.input.model), labels, members, weights, Path(job.output.bundle)
    )


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
