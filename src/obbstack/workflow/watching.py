"""Following the jobs' logs: a live table on a terminal, plain lines elsewhere."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from obbstack.workflow.job import DONE, FAILED, STARTED


def _title(log: Path, logs: Path) -> str:
    parts = log.relative_to(logs).with_suffix("").parts
    return " ".join(part for part in parts if not re.fullmatch(r"[0-9a-f]{16}|0", part))


class Watcher:
    """Reads what the jobs of this run add to their logs, which works on a cluster too."""

    def __init__(self, out: Path) -> None:
        self.logs = out / "logs"
        self.stale = {log: log.stat().st_mtime_ns for log in self._files()}
        self.seen: dict[Path, str] = {}
        self.latest: dict[Path, str] = {}

    def _files(self) -> list[Path]:
        return sorted(log for log in self.logs.rglob("*.log") if log.name != "snakemake.log")

    def poll(self) -> list[str]:
        news = []
        for log in self._files():
            with suppress(FileNotFoundError):  # Snakemake removes a log when it starts the job
                changed = log.stat().st_mtime_ns
                if self.stale.get(log) == changed:
                    continue
                self.stale[log] = changed
                text = log.read_text("utf-8", "replace")
                seen = self.seen.get(log, "")
                self.seen[log] = text = text[: text.rfind("\n") + 1]
                lines = text.removeprefix(seen).splitlines()
                self.latest[log] = lines[-1] if lines else self.latest.get(log, STARTED)
                quiet = "unexpected error" in lines  # the traceback stays in the log
                news += [
                    f"{_title(log, self.logs)}: {line}"
                    for line in lines[-1 if quiet else 0 :]
                    if line != STARTED and not log.parent.parent.name.startswith("index")
                ]
        return news

    def failures(self) -> list[str]:
        def cause(log: Path, line: str) -> str:
            if not self.seen[log]:
                return "could not start, for a reason that Snakemake's log gives"
            return f"{line if line.startswith(FAILED) else 'was stopped or killed'}\n  log: {log}"

        failed = ((log, line) for log, line in self.latest.items() if line != DONE)
        return [f"{_title(log, self.logs)} {cause(log, line)}" for log, line in failed]

    def _table(self) -> str:
        busy = [
            f"{_title(log, self.logs):<30} {line}"
            for log, line in self.latest.items()
            if line != DONE
        ]
        return "\n".join([*busy, f"{len(self.latest) - len(busy)} jobs done"])

    def follow(self, process: "subprocess.Popen[bytes]", show: bool) -> None:
        """Return when Snakemake has ended."""

        def ended() -> bool:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
            return process.poll() is not None

        if show and sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live
            from rich.text import Text

            with Live(console=Console(stderr=True), auto_refresh=False) as live:
                while process.returncode is None:
                    ended()
                    self.poll()
                    live.update(
                        Text(self._table(), overflow="ellipsis", no_wrap=True), refresh=True
                    )
        while process.returncode is None:
            ended()
            if (news := self.poll()) and show:
                print(*news, sep="\n", file=sys.stderr, flush=True)
        self.poll()
