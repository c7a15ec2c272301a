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
    member = job.params.member
    found = concatenate([parquet.load(file) for file in job.input.found])
    merged = merge_stored(found, TileStore(Path(job.input.tiles)), member.group(Merging))
    for file in job.input.alignment:
        merged = aligned(merged, read_json(Path(file)))
    train, val, test = (
        frozenset(read_json(job.params.data.folder / f"{split}.json"))
        for split in ("train", "val", "test")
    )
    with_val = member.learns_from(member.trainings[job.wildcards.split]) != ("train",)
    # Separate folders may reuse a name; such a held-out scene was not trained on.
    trained_on = (train | val if with_val else train - val) - test
    parquet.save(replace(merged, trained_on=trained_on), job.output.detections)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
