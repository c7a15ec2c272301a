"""Train one member, resuming an interrupted training with the same fingerprint."""

from pathlib import Path

from obbstack.imagery.store import TileStore
from obbstack.training.devices import claim_devices
from obbstack.training.member import Training
from obbstack.training.sampling import JoinedTiles, Tiles, usable_tiles
from obbstack.workflow.job import Job, run
from obbstack.workflow.validation import Validation


def main(job: Job) -> None:
    member, stores = job.params.member, [TileStore(Path(file)) for file in job.input.tiles]
    tiles: Tiles = JoinedTiles(*stores) if len(stores) > 1 else stores[0]
    backbone = Path(job.input.backbone[0]) if job.input.backbone else member.pretrained or None
    score = Validation(member, job.params.data, tiles.classes) if len(stores) == 1 else None
    recipe = member.recipe(len(usable_tiles(stores[0], member.settings["empty_tiles"])))
    what = member.model, member.network, recipe, tiles
    training = Training(*what, Path(job.output.weights), backbone, member.start_from, score)
    with claim_devices(
        member.device, job.threads, max(member.resources.gpu, 1), member.deterministic
    ) as devices:
        training.run(devices)


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
