"""Lets `members.py` run where obbstack and numba are not installed. Import it first."""

import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

sys.path.append(str(Path(__file__).parent.parent / "src"))

HAS_NUMBA = find_spec("numba") is not None
if not HAS_NUMBA:
    sys.modules["numba"] = interpreted = ModuleType("numba")
    interpreted.njit = lambda **_: lambda function: function
    interpreted.config = SimpleNamespace(NUMBA_NUM_THREADS=1)
    import bare_nms

    from obbstack.training import inference

    inference.suppressed = bare_nms.suppressed
