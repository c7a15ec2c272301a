"""Give a kept epoch's weights their public name."""

from pathlib import Path

from obbstack.files import link_or_copy
from obbstack.names import KEPT_EPOCH
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    output = Path(job.output.weights)
    link_or_copy(output.with_name(KEPT_EPOCH.format(job.wildcards.epoch)), output)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
