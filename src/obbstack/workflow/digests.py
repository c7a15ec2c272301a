"""Fingerprints of settings, data and code. Only content counts, never a date or a path."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from obbstack.errors import InputError
from obbstack.files import read_json, write_text
from obbstack.workflow import PACKAGE, ROOT

# Plumbing and defaults: what they decide is in the settings that a fingerprint already holds.
UNTRACKED = {
    "errors",
    "progress",
    "files",
    "arrays",
    "table",
    "settings",
    "presets",
    "config",
    "workflow.plan",
    "workflow.validation",
}
# `formats.reading` imports these by name, where `code_digest` cannot follow.
FORMAT_MODULES = [f"obbstack.formats.{file.stem}" for file in (PACKAGE / "formats").glob("*.py")]
_IMPORT = re.compile(r"^\s*from obbstack\.?([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def digest(*values: Any) -> str:
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@cache
def _source(file: Path) -> tuple[str, list[str]]:
    """Return a file's digest, and the package's modules that it imports."""
    text, imported = file.read_text(encoding="utf-8"), []
    for module, names in _IMPORT.findall(text):
        imported += [
            module,
            *(f"{module}.{name}".lstrip(".") for name in re.findall(r"\w+", names)),
        ]
    return digest(text), imported


def code_digest(script: str | None = None, modules: Iterable[str] = ()) -> str:
    """Cover a rule's script, the named modules, and whatever of this package those import."""
    files: dict[str, Path] = {"": ROOT / "workflow_scripts" / f"{script}.py"} if script else {}
    waiting = []
    for module in modules:
        if module.startswith("obbstack."):
            waiting.append(module.removeprefix("obbstack."))
        elif (spec := find_spec(module)) and spec.origin:
            files[module] = Path(spec.origin)
        else:
            raise InputError(
                f"cannot import '{module}'; install it or add its folder to PYTHONPATH"
            )
    waiting += [name for file in files.values() for name in _source(file)[1]]
    while waiting:
        name = waiting.pop()
        file = PACKAGE / f"{name.replace('.', '/')}.py"
        if name not in files and name not in UNTRACKED and file.is_file():
            files[name] = file
            waiting += _source(file)[1]
    return digest({name: _source(file)[0] for name, file in files.items()})


class FileDigests:
    """Digests of users' files, remembered so that only a file that was written to is read again."""

    def __init__(self, memo: Path) -> None:
        self.memo = memo
        self.known: dict[str, str] = read_json(memo) if memo.exists() else {}

    def __call__(self, files: Iterable[str]) -> dict[str, str]:
        try:
            # The change time catches an edit that restored the size and the modification time.
            stamps = {
                f: f"{s.st_size}:{s.st_mtime_ns}:{s.st_ctime_ns}:"
                for f in files
                for s in [os.stat(f)]
            }
            stale = [
                file
                for file, stamp in stamps.items()
                if not self.known.get(file, "").startswith(stamp)
            ]
            with ThreadPoolExecutor(8) as pool:
                batches = pool.map(
                    lambda k: [_hash_file(file) for file in stale[k : k + 16]],
                    range(0, len(stale), 16),
                )
                hashes = [each for batch in batches for each in batch]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None
        if stale:
            self.known |= {
                file: stamps[file] + each for file, each in zip(stale, hashes, strict=True)
            }
            write_text(self.memo, json.dumps(self.known))
        return {file: self.known[file][-32:] for file in stamps}
