"""Array types, the decorator of compiled loops, and the cores that may run them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
CORES: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile a loop on first use and keep the machine code on disk."""
    return cast(Function, numba.njit(cache=True, nogil=True, error_model="numpy")(function))


def inner(function: Function) -> Function:
    """Compile a helper that allocates nothing. Counting references to its arrays is costly."""
    options: dict[str, Any] = {
        "cache": True,
        "error_model": "numpy",
        "_nrt": False,
        "forceinline": True,
    }
    return cast(Function, numba.njit(**options)(function))
