"""Measure how one member's boxes lie against the training labels."""

from pathlib import Path

import numpy as np

from obbstack.ensemble.alignment import measure_alignment
from obbstack.files import write_json
from obbstack.formats import parquet
from obbstack.imagery.merging import merge_stored
from obbstack.imagery.store import TileStore
from obbstack.settings import Inference, Merging
from obbstack.training.detection import Member
from obbstack.training.devices import claim_devices
from obbstack.training.weights import load_weights
from obbstack.workflow.job import Job, run

TILES = 128


def main(job: Job) -> None:
    member, tiles = job.params.member, TileStore(Path(job.input.tiles[0]))
    labelled = np.flatnonzero(np.diff(tiles.first_object))
    with claim_devices(member.device, job.threads, 1, member.deterministic) as (device,):
        detector = Member(*load_weights(Path(job.input.weights)), member.group(Inference), device)
        found = detector.detect_stored(tiles, labelled[:: -(-len(labelled) // TILES)])
    boxes, labels = merge_stored(found, tiles, Merging()), parquet.load(job.input.labels[0])
    write_json(Path(job.output.alignment), measure_alignment(boxes, labels))


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
