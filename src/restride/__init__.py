"""Triton kernels that replace PyTorch's indexing and data-movement operators.

The names below are the public interface; the subpackages are not.
"""

from restride.dispatch.direct import (
    cat,
    gather,
    gather_backward,
    index_add,
    index_add_,
    index_select,
    repeat,
    scatter_add,
    scatter_add_,
    vstack,
)
from restride.dispatch.explain import explain
from restride.dispatch.switch import disable, enable, use

__version__ = "0.1.0"

__all__ = [
    "cat",
    "disable",
    "enable",
    "explain",
    "gather",
    "gather_backward",
    "index_add",
    "index_add_",
    "index_select",
    "repeat",
    "scatter_add",
    "scatter_add_",
    "use",
    "vstack",
]
