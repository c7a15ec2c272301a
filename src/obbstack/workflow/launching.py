"""`obbstack run`: check, lock, start Snakemake, and say how it ended."""

import fcntl
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from obbstack.config import SettingError
from obbstack.config_file import explained, load_config
from obbstack.errors import ObbstackError
from obbstack.files import write_json
from obbstack.names import RUN_MARKER
from obbstack.workflow import ROOT
from obbstack.workflow.digests import digest
from obbstack.workflow.explaining import explain
from obbstack.workflow.plan import Plan, claim_directory, make_plan
from obbstack.workflow.watching import Watcher

_DRY = re.compile(r"-[a-zA-Z]*n[a-zA-Z]*$|--dry-?run$")
_ONLY_LOOKS = (
    "--dag",
    "--rulegraph",
    "--filegraph",
    "--list",
    "--summary",
    "--detailed-summary",
    "--lint",
    "--report",
)
_OWN_CORES = ("--cores", "-c", "--profile", "--executor", "-e", "--jobs", "-j")


@contextmanager
def locked(out: Path) -> Iterator[int]:
    """Hold a run directory. The kernel frees the lock when its holders die, so none is ever stale."""
    with (out / RUN_MARKER).open("a") as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ObbstackError(
                f"{out}: another run is at work here; wait for it or stop it"
            ) from None
        yield marker.fileno()


def plan_from(file: Path, out: Path) -> tuple[Plan, Path]:
    """Return the plan, and a frozen copy of the config that later edits cannot reach."""
    config = load_config(file)
    try:
        plan = make_plan(config, out)
    except SettingError as error:
        raise explained(error, file) from None
    content = config.model_dump(mode="json", exclude_unset=True)
    frozen = out / "store/configs" / f"{digest(content)}.json"
    write_json(frozen, content)
    return plan, frozen


def _command(frozen: Path, out: Path, options: Sequence[str]) -> list[str]:
    options = (
        re.sub(
            r"--profile[=\0]slurm(?=\0|$)",
            lambda _: f"--profile\0{ROOT / 'profiles/slurm'}",
            "\0".join(options),
        ).split("\0")
        if options
        else []
    )
    command = [sys.executable, "-m", "snakemake", *options]
    command += [
        "--snakefile",
        str(ROOT / "Snakefile"),
        "--directory",
        str(out),
        "--configfile",
        str(frozen),
        "--nolock",
    ]
    if not any(option.startswith(_OWN_CORES) for option in options):
        command += ["--cores", "all"]
    if (out / "members").exists() and not any(out.glob(".snakemake/metadata*")):
        # Copied without Snakemake's notes, the fixed-name results could be of other settings.
        command += ["--forcerun", "merge_tiles", "import_member"]
    return command


def launch(file: Path, out: Path, options: Sequence[str] = (), verbose: bool = False) -> bool:
    """Run the workflow. Return whether jobs could run, as opposed to a dry run or a listing."""
    out = out.absolute()
    load_config(file)  # a bad config must not leave a directory behind
    claim_directory(out)
    if any(_DRY.match(option) or option.startswith(_ONLY_LOOKS) for option in options):
        plan, frozen = plan_from(file, out)
        status = subprocess.run(_command(frozen, out, options), check=False).returncode
        print(
            *explain(plan, out),
            sep="\n",
            file=sys.stdout if any(map(_DRY.match, options)) else sys.stderr,
        )
        if status:
            raise ObbstackError(f"snakemake ended with status {status}")
        return False
    with locked(out) as lock:
        plan, frozen = plan_from(file, out)
        print(*explain(plan, out), sep="\n", file=sys.stderr)
        (log := out / "logs/snakemake.log").parent.mkdir(exist_ok=True)
        watcher = Watcher(out)
        with log.open("wb") as output:
            to = None if verbose else output
            process = subprocess.Popen(
                _command(frozen, out, options), stdout=to, stderr=to, pass_fds=[lock]
            )
        signal.signal(signal.SIGTERM, lambda *_: _stop(process))
        try:
            watcher.follow(process, show=not verbose)
        except KeyboardInterrupt:
            process.wait()
            raise
    if process.returncode:
        own = "\n".join(log.read_text("utf-8", "replace").splitlines()[-12:])
        details = "\n".join(watcher.failures()) or own
        raise ObbstackError(
            f"the run did not finish; the same command goes on from here.\n{details}\nSnakemake's log: {log}"
        )
    return True


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Pass SIGTERM on to local jobs, which Snakemake would wait for, so that they checkpoint now."""
    import psutil  # installed with Snakemake

    process.terminate()
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "python" in child.name() and child.cmdline()[-1].endswith(".py"):
                child.terminate()
