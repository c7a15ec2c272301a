"""Copy a split's checked scenes or labels into the store."""

import shutil
from pathlib import Path

from obbstack.files import replacing
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    with replacing(Path(job.output.index)) as temporary:
        shutil.copyfile(job.params.surveyed, temporary)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
