"""Standing in front of every layer's `propagate` and `edge_updater` while restride is on. PyG is never imported here.

Only classes are touched, so a layer's copies and pickles hold nothing of restride's.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache, update_wrapper, wraps
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import torch

from restride.geometric import calls
from restride.integrations.registration import lock
from restride.log import logger

MODULE = "torch_geometric.nn.conv.message_passing"
GENERATOR = "_set_jittable_templates"  # writes a class's own two methods, when its first layer is made
METHODS = ("propagate", "edge_updater")
SPARES = ("_orig_propagate", "_jinja_propagate")  # which a layer takes as it enters and leaves explain mode

_originals: dict[Callable[..., Any], FunctionType] = {}  # of our wrappers
_is_on = False


def switch(on: bool) -> None:
    global _is_on
    if on or _is_on:
        _is_on = on
        _apply()


def _apply() -> None:
    with lock:
        if _Finder in sys.meta_path:
            sys.meta_path.remove(_Finder)
        if _is_on and MODULE not in sys.modules:
            sys.meta_path.insert(0, _Finder)
        elif base := _base():
            _patch(_family(base), _is_on)


def _base() -> type | None:
    """`MessagePassing`, if all that we rely on is where it was."""
    base = getattr(sys.modules.get(MODULE), "MessagePassing", None)
    found = vars(base) if isinstance(base, type) else {}
    if all(isinstance(found.get(name), FunctionType) for name in (GENERATOR, *METHODS)) and "explain" in found:
        return base
    if _is_on:
        logger.info("no layer will be fused: this PyTorch Geometric's MessagePassing is not one that restride knows")
    return None


def _family(kind: type) -> Iterator[type]:
    yield kind
    children: list[type] = kind.__subclasses__()
    for child in children:
        yield from _family(child)


def _patch(classes: Iterable[type], on: bool) -> None:
    for kind in classes:
        for name in (GENERATOR, *METHODS, *SPARES):
            if isinstance(held := vars(kind).get(name), FunctionType):
                original = _originals.get(held, held)
                if (wanted := _wrapper(original, name == GENERATOR) if on else original) is not held:
                    setattr(kind, name, wanted)


@cache  # torch.compile guards on a method's identity, so it must be the same at every `enable`
def _wrapper(original: FunctionType, generates: bool) -> Callable[..., Any]:
    wrapper = (_generating if generates else _fusing)(original)
    _originals[wrapper] = original
    return wrapper


def _generating(original: FunctionType) -> Callable[..., Any]:
    @wraps(original)
    def generate(layer: Any, *args: Any, **kwargs: Any) -> Any:
        """PyG inspects the methods that it replaces, and keeps them. So it gets to see its own."""
        with lock:
            base = _base()
            classes = [kind for kind in type(layer).__mro__ if base and issubclass(kind, base)]
            _patch(classes, False)
            try:
                return original(layer, *args, **kwargs)
            finally:
                _patch(classes, _is_on)

    return generate


def _fusing(original: FunctionType) -> Callable[..., Any]:
    """TorchScript compiles the wrapped source in the wrapper's globals. So those are the original's, and go unused."""
    is_compiling, call = torch.compiler.is_compiling, calls.call

    def fusing(self: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **kwargs) if is_compiling() else call(original, self, args, kwargs)

    wrapper = FunctionType(fusing.__code__.replace(), original.__globals__, closure=fusing.__closure__)
    return update_wrapper(wrapper, original)


class _Finder:
    """Has the classes patched as soon as the program imports them."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(cls) + 1 :]
        others = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, others), None)) and (loader := spec.loader):

            def exec_module(module: ModuleType) -> None:
                module.__loader__ = spec.loader = loader
                loader.exec_module(module)
                _apply()

            spec.loader = copy.copy(loader)
            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
