"""Not the original torch_scatter: restride's implementation of its functions, under its name."""

import sys
from importlib import import_module

from restride.torch_scatter import *  # noqa: F403
from restride.torch_scatter import __all__, __version__, composite, utils  # noqa: F401

_SUBMODULES = {name: name for name in ("scatter", "segment_coo", "segment_csr", "composite", "utils")}
_SUBMODULES |= {f"composite.{name}": "composite" for name in ("softmax", "logsumexp", "std")}
for _name, _own in _SUBMODULES.items():
    sys.modules[f"{__name__}.{_name}"] = import_module(f"restride.torch_scatter.{_own}")
