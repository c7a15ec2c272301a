"""Oriented-box detectors and their learned ensemble."""

from typing import TYPE_CHECKING, Any

from obbstack.errors import InputError, ObbstackError

if TYPE_CHECKING:
    from obbstack.api import (
        compare,
        evaluate,
        fit,
        fuse,
        iou,
        load_model,
        nms,
        read,
        save_model,
        wbf,
        write,
    )

__all__ = [
    "InputError", "ObbstackError", "compare", "evaluate", "fit", "fuse", "iou", "load_model", "nms",
    "read", "save_model", "wbf", "write",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that commands and detectors do not pay for pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'obbstack' has no attribute '{name}'")
    import obbstack.api

    return getattr(obbstack.api, name)
