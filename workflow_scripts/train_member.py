"""Train one member, resuming an interrupted training with the same fingerprint."""

from pathlib import Path

from obbstack.imagery.store import TileStore
from obbstack.settings import Recipe
from obbstack.training.devices import claim_device
from obbstack.training.member import train_member
from obbstack.workflow.job import Job, run


def main(job: Job) -> None:
    member, tiles, output = (
        job.params.member,
        TileStore(Path(job.input.tiles)),
        Path(job.output.weights),
    )
    backbone = Path(job.input.backbone[0]) if job.input.backbone else member.pretrained or None
    with claim_device(member.device, job.threads) as device:
        recipe = member.group(Recipe)
        train_member(
            member.model, member.network, recipe, tiles, output, device, backbone, member.start_from
        )


if __name__ == "__main__":
    run(main, snakemake)  # type: ignore[name-defined]  # noqa: F821
