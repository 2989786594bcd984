"""Whether one call of a layer's `propagate` or `edge_updater` is fused. If not, PyG's own code runs it."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from restride.backends import detect
from restride.backends.profile import MIB, Backend
from restride.diagnostics import record
from restride.errors import Refused, Unsupported
from restride.geometric import private
from restride.integrations.stand_in import MAX_WIDENED_BYTES
from restride.runtime import settings
from restride.runtime.bounded import BoundedCache
from restride.runtime.private import hidden_from_dynamo, saving_hooks
from restride.runtime.settings import Settings

if TYPE_CHECKING:
    from restride.geometric.capture import Traced

LEAST_BYTES = 384 * MIB  # of the messages. With less, the device saves less time than the host spends.
EDGE_BYTES = 128  # what a message's ids and atomics count for, beside its row
LEAST_ROW_BYTES = 128  # narrower ones are as quick on atomics, with no sorts
MOST_ROWS = 2  # of a table, for each edge. The backward pass may need a copy of it, instead of the messages.
MOST_KINDS = 32  # of call, for one layer
PLAIN = (Tensor, nn.Parameter)


@dataclass(eq=False)
class Notes:
    """On one layer, for each kind of call. They are kept apart from it, where no copy or pickle finds them."""

    traces: dict[Hashable, "Traced"] = field(default_factory=dict)
    spent: Counter[Hashable] = field(default_factory=Counter)  # traces that it has had to leave behind
    refusals: dict[Hashable, str] = field(default_factory=dict)


_notes = WeakIdKeyDictionary()
_shared: BoundedCache["Traced"] = BoundedCache(256)  # by all layers, since each trace has its guards


@hidden_from_dynamo
def call(method: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (active := settings.active) and active.fuses:
        outcome = "fused"
        try:
            return _fused(method, layer, args, kwargs, active)
        except Refused as refusal:
            outcome = str(refusal)
        finally:
            if record.OPEN:
                record.layer_called(_notes_on(layer), type(layer).__name__, method.__name__, outcome)
    return method(layer, *args, **kwargs)


def _fused(
    method: Callable[..., Any], layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], active: Settings
) -> Any:
    """Raises `Refused` before any of the layer's code has run."""
    edges: Any = args[0] if args else kwargs.get("edge_index")
    if type(edges) not in PLAIN or edges.layout != torch.strided or edges.dim() != 2:
        raise Unsupported("its edges are not a plain edge_index")
    if not (backend := detect.for_device(edges.device)):
        raise Unsupported("it is not on restride's device")
    tensors, count = list(_tensors_in((*args, *kwargs.values()))), edges.shape[1]
    if not all(type(one) in PLAIN and one.layout == torch.strided and not one.is_nested for one in tensors):
        raise Unsupported("an argument is not a plain tensor")
    least = settings.least_bytes(backend, active.min_bytes)
    row_bytes, rows = max((_rows(one, layer.node_dim) for one in tensors if one.is_floating_point()), default=(0, 0))
    extra, bar = (EDGE_BYTES, LEAST_BYTES) if least is None else (0, max(least, 1))
    if count * (row_bytes + extra) < bar:
        raise Unsupported("its messages are small")
    if least is None and (row_bytes < LEAST_ROW_BYTES or rows > MOST_ROWS * count):
        raise Unsupported("its messages are narrow" if row_bytes < LEAST_ROW_BYTES else "it has few edges")
    if reason := _watcher(layer):
        raise Unsupported(reason)

    forms = tuple(_form(one, layer.node_dim) for one in tensors)
    kind: Any = method, type(layer), forms, layer.training, torch.is_grad_enabled(), edges.device, active
    return _run(kind, (method, layer, args, kwargs), backend, active, _waits(least, count * row_bytes, edges))


def _run(kind: Hashable, call: tuple[Any, ...], backend: Backend, active: Settings, waits: bool) -> Any:
    """Layers share their traces. One that finds those spent starts afresh, though not for ever."""
    from restride.geometric import capture

    notes = _notes_on(layer := call[1])
    if kind in notes.refusals:
        raise Unsupported(notes.refusals[kind])
    if kind not in notes.traces:
        if len(notes.traces) >= MOST_KINDS:
            raise Unsupported("its arguments keep changing")
        if notes.spent[kind] or not (shared := _shared.get(kind)):
            target = capture.Target(backend, active, type(layer).__name__, _has_one_winner(backend))
            _shared.put(kind, shared := capture.Traced(target))
        notes.traces[kind] = shared
    try:
        return notes.traces[kind].run(*call, waits=waits)
    except Unsupported as refusal:
        notes.spent[kind] += max(notes.traces[kind].count, 1)
        if notes.spent[kind] > capture.MOST_TRACES or not isinstance(refusal, capture.Spent):
            notes.refusals[kind] = str(refusal)
            raise
    del notes.traces[kind]
    return _run(kind, call, backend, active, waits)


def _tensors_in(arguments: Any) -> Iterator[Tensor]:
    for one in arguments:
        if isinstance(one, Tensor):
            yield one
        elif isinstance(one, (tuple, list, dict)):
            yield from _tensors_in(one.values() if isinstance(one, dict) else one)


def _rows(tensor: Tensor, node_dim: int) -> tuple[int, int]:
    """The bytes of each, and their number."""
    rows = tensor.shape[node_dim] if -tensor.dim() <= node_dim < tensor.dim() else tensor.numel()
    return tensor.nbytes // max(rows, 1), rows


def _form(tensor: Tensor, node_dim: int) -> Hashable:
    """Calls of different widths are traced apart, so that no width becomes a symbol."""
    widths = tensor.shape[node_dim:][1:] if tensor.is_floating_point() else ()
    return tensor.dtype, tensor.dim(), widths, tensor.requires_grad


def _watcher(layer: Any) -> str:
    """What would see the messages, or the operators that make them."""
    if reason := private.transform_at_work():
        return reason
    if layer.explain:
        return "it is being explained"
    if private.is_replica(layer):
        return "DataParallel makes it anew at every step"
    for module in layer.modules():
        if any(getattr(module, name, True) for name in _hook_tables(module.__class__)):
            return "it has hooks"
        if module is not layer and private.has_hooks(module):
            return "a module in it has hooks"
    return ""


@cache
def _hook_tables(kind: type) -> list[str]:
    """PyG's, which it skips while it is traced. One that is not where its name says counts as full."""
    names = (name for name in dir(kind) if name.startswith("register_") and not hasattr(nn.Module, name))
    is_layer = hasattr(kind, "propagate")
    return [f"{name.removeprefix('register')}s" for name in names if is_layer and name.endswith("_hook")]


def _has_one_winner(backend: Backend) -> bool:
    """Whether PyG would take an extreme from torch_scatter, which gives one of several ties all of the gradient."""
    has_package = getattr(sys.modules.get("torch_geometric.typing"), "WITH_TORCH_SCATTER", True)
    return backend.device_type != "cpu" and has_package


def _waits(least: int | None, nbytes: int, edges: Tensor) -> bool:
    """For its kernels. PyG may stand in meanwhile, unless the messages are huge or the call has to repeat."""
    is_asked = least == 0 or settings.waits() or record.reruns()
    repeats = torch.are_deterministic_algorithms_enabled() or saving_hooks() is not None  # as in checkpointing
    return is_asked or repeats or nbytes > MAX_WIDENED_BYTES or detect.is_capturing(edges.device)


def _notes_on(layer: nn.Module) -> Notes:
    return _notes.get(layer) or _notes.setdefault(layer, Notes())  # type: ignore[no-any-return]
