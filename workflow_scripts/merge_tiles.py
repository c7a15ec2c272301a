"""Merge one member's tiles into scenes."""

from dataclasses import replace
from pathlib import Path

from obbstack.ensemble.alignment import aligned
from obbstack.files import read_json
from obbstack.formats import parquet
from obbstack.imagery.merging import merge_stored
from obbstack.imagery.store import TileStore
from obbstack.settings import Merging
from obbstack.table import concatenate
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    found = concatenate([parquet.load(file) for file in job.input.found])
    merged = merge_stored(found, TileStore(Path(job.input.tiles)), job.params.member.group(Merging))
    for file in job.input.alignment:
        merged = aligned(merged, read_json(Path(file)))
    train, *held_out = (
        frozenset(read_json(job.params.data.folder / f"{split}.json"))
        for split in ("train", "val", "test")
    )
    # Separate folders may reuse a name; such a scene of val or test was not trained on.
    parquet.save(replace(merged, trained_on=train.difference(*held_out)), job.output.detections)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
