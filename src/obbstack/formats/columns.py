"""Text as Arrow columns, so that millions of lines need no Python loop.

Arrays cross to NumPy by buffer, since Arrow's own conversions import pandas and that would add a
third of a second to every command.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obbstack.arrays import Floats, Ints
from obbstack.errors import InputError
from obbstack.formats.rows import Where


def to_numpy(array: Any) -> NDArray[Any]:
    return np.from_dlpack(array)


def to_arrow(values: NDArray[Any]) -> Any:
    values = np.ascontiguousarray(values)
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    if values.dtype.kind in "OU":
        return strings(values.tolist())
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def strings(texts: Sequence[str]) -> Any:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return pa.LargeStringArray.from_buffers(
        len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    )


def names_and_codes(column: Any) -> tuple[tuple[str, ...], Ints]:
    coded = column.dictionary_encode()
    return tuple(coded.dictionary.to_pylist()), to_numpy(coded.indices).astype(np.int64)


def numbers(column: Any, where: Where) -> Floats:
    try:
        return to_numpy(column.cast(pa.float64()))
    except pa.ArrowInvalid:
        while len(column) > 1:  # halve down to the first cell that fails
            half = column[: len(column) // 2]
            try:
                half.cast(pa.float64())
                column = column[len(half) :]
            except pa.ArrowInvalid:
                column = half
        cell = column[0].as_py()
        hint = " (use a point for decimals)" if "," in cell else ""
        raise InputError(f"{where(column.offset)}: '{cell[:40]}' is not a number{hint}") from None
