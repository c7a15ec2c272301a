"""The files inside a folder or a zip archive, which is read in place and never unpacked."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from obbstack.errors import InputError
from obbstack.files import decode, read_bytes, read_text
from obbstack.names import IMAGE_SUFFIXES, RUN_MARKER, RUN_OUTPUTS, SHEET_ENDING, composed, scene_of

MAX_BYTES = 2 << 30  # of one text file, or of all that an archive unpacks to


class Document(NamedTuple):
    where: str  # for messages
    stem: str
    suffix: str  # in lower case
    read: Callable[[], bytes]

    def text(self) -> str:
        return decode(self.read(), self.where)


def _document(where: str, read: Callable[[], bytes]) -> Document:
    stem, suffix = os.path.splitext(os.path.basename(where))
    return Document(where, composed(stem), suffix.lower(), read)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX" or name.endswith(SHEET_ENDING)


def files_under(path: Path) -> list[str]:
    """List a folder's files at any depth, sorted and without hidden ones; a file lists itself."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [str(path)]
    found = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not _is_litter(name)]
        if "store" in folders and os.path.exists(f"{folder}/{RUN_MARKER}"):  # a run among its data
            folders[:] = [name for name in folders if name not in RUN_OUTPUTS]
            names = [name for name in names if name not in RUN_OUTPUTS]
        found += [f"{folder}/{name}" for name in names if not _is_litter(name)]
    return sorted(found)


def find_images(*paths: Path) -> dict[str, Path]:
    """Return the named images, and those in the named folders, by scene."""
    images: dict[str, Path] = {}
    for path in paths:
        files = [
            file
            for file in files_under(path)
            if os.path.splitext(file)[1].lower() in IMAGE_SUFFIXES
        ]
        if not files:
            raise InputError(f"{path}: no images ({', '.join(sorted(IMAGE_SUFFIXES))})")
        for file in map(Path, files):
            if images.setdefault(name := composed(file.stem), file) != file:
                raise InputError(f"{file} and {images[name]} would both be the scene '{name}'")
    return images


def read_scene_list(path: Path) -> dict[str, int]:
    """Read one scene or image name a line. Return each name with its line number."""
    lines = enumerate((line.strip() for line in read_text(path).splitlines()), 1)
    names = {scene_of(line): number for number, line in lines if line and line[0] != "#"}
    if not names:
        raise InputError(f"{path}: lists no scenes")
    return names


def _read_file(file: str) -> bytes:
    if os.path.isfile(file) and os.path.getsize(file) > MAX_BYTES:
        raise InputError(f"{file}: over the limit of {MAX_BYTES >> 30} GiB for one file")
    return read_bytes(Path(file))


@contextmanager
def open_documents(path: Path) -> Iterator[list[Document]]:
    if path.suffix.lower() != ".zip" or not path.is_file():
        yield [_document(file, partial(_read_file, file)) for file in files_under(path)]
        return
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path}: unpacks to over the limit of {MAX_BYTES >> 30} GiB")
            yield [
                _document(f"{path}/{name}", partial(archive.read, name))
                for name in sorted(archive.namelist())
                if not name.endswith("/") and not any(map(_is_litter, name.split("/")))
            ]
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{path}: unreadable zip archive: {error}") from None


def require_distinct(documents: Sequence[Document]) -> None:
    """Two files of one name would be two sets of boxes, silently added together."""
    seen: dict[str, Document] = {}
    for document in documents:
        if seen.setdefault(document.stem, document) is not document:
            raise InputError(
                f"{seen[document.stem].where} and {document.where} have the same name; "
                "give the folder that holds just one of them"
            )
