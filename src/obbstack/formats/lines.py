"""The lines of many small text files, split into fields at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from obbstack.arrays import Floats
from obbstack.errors import InputError
from obbstack.formats.columns import numbers, strings, to_arrow, to_numpy
from obbstack.formats.sources import Document


class Lines:
    """The lines that are not blank, comments or matched by ``skip``, and where each came from."""

    def __init__(self, documents: Sequence[Document], skip: str = "") -> None:
        self.documents = documents
        texts = [document.text() for document in documents]
        texts = [
            text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
            for text in texts
        ]
        per_file = pc.split_pattern(strings(texts), "\n")
        lines = pc.utf8_trim_whitespace(per_file.flatten())
        unwanted = (
            pc.match_substring_regex(lines, f"^({skip})") if skip else pc.starts_with(lines, "#")
        )
        kept = np.flatnonzero(
            to_numpy(pc.binary_length(lines)) * ~to_numpy(unwanted.cast("uint8")).view(bool)
        )
        first = to_numpy(per_file.offsets)
        self.document = np.searchsorted(first, kept, side="right") - 1
        self.number = kept - first[self.document] + 1
        self.text = lines.take(to_arrow(kept))

    def __len__(self) -> int:
        return len(self.number)

    def where(self, row: int) -> str:
        return f"{self.documents[self.document[row]].where}, line {self.number[row]}"

    def split(self, count: int, expected: str, text_first: bool = False) -> tuple[Floats, Any]:
        """Split each line into ``count`` numbers and a text, which may hold spaces."""
        fields = pc.ascii_split_whitespace(self.text, max_splits=count, reverse=text_first)
        found = to_numpy(pc.list_value_length(fields))
        if (found <= count).any():
            row = int((found <= count).argmax())
            raise InputError(
                f"{self.where(row)}: expected '{expected}' with spaces between, "
                f"but found {found[row]} fields: '{self.text[row].as_py()[:80]}'"
            )
        cells, index = fields.flatten(), np.arange(len(self) * (count + 1)).reshape(-1, count + 1)
        numeric, text = (index[:, 1:], index[:, 0]) if text_first else (index[:, :-1], index[:, -1])
        values = numbers(
            cells.take(to_arrow(numeric.ravel())), lambda cell: self.where(cell // count)
        )
        return values.reshape(-1, count), cells.take(to_arrow(text))


def format_lines(*columns: Any) -> str:
    """Join Arrow or NumPy columns with spaces. Numbers get the fewest digits that read back."""
    if not len(columns[0]):
        return ""
    cells = [
        (to_arrow(c) if isinstance(c, np.ndarray) else c).cast("large_string") for c in columns
    ]
    space, newline, nothing = strings([" ", "\n", ""])
    cells[-1] = pc.binary_join_element_wise(cells[-1], newline, nothing)
    lines = pc.binary_join_element_wise(*cells, space)
    _, offsets, data = lines.buffers()
    return str(data[: np.frombuffer(offsets, np.int64)[len(lines)]].to_pybytes().decode())
