"""Fit the meta-learner on val."""

from pathlib import Path

from obbstack.files import write_json
from obbstack.workflow.fusing import fit_or_fall_back, load_labels, load_members
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    plan = job.params.plan
    labels = load_labels(job.input.val_labels, plan.data.classes)
    members = load_members(job.input.val)
    write_json(Path(job.output.model), fit_or_fall_back(labels, members, plan.ensemble).to_json())


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
