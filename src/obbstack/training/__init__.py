"""The one training loop, and batched inference."""

import gc

# Importing these makes so many lasting objects that searching them for garbage nearly doubles its time.
if gc.isenabled():
    gc.disable()
    try:
        import timm  # noqa: F401
        import torch  # noqa: F401
    finally:
        gc.enable()
