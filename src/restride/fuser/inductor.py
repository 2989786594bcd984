"""Having torch.compile run the pass while restride is on. Nothing of Inductor is imported until it compiles."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from torch.fx import Graph

from restride.backends import detect
from restride.backends.profile import Backend
from restride.fused import terms
from restride.fuser import listing, private
from restride.log import logger
from restride.runtime import files, settings
from restride.runtime.settings import Settings


def install() -> None:
    """For good: while restride is off, a compile is not touched."""
    private.wrap_inductor(_own_pass)


def _own_pass() -> tuple[Callable[[Graph], None], object] | None:
    """With all that its outcome depends on beside the graph. A graph from the caches would list nothing."""
    active = settings.active
    if not (active and active.fuses and (backend := detect.for_process(active.choice))):
        return None
    chip = backend.name, backend.device_type, backend.cache_bytes, backend.float64, backend.is_interpreted
    key = repr((_source_digest(), sorted(active.operators), active.min_bytes, chip))
    return partial(_run, backend, active), None if listing.is_wanted() else key


def _run(backend: Backend, active: Settings, graph: Graph) -> None:
    from restride.fuser import graph_pass, warming

    try:
        verdicts = graph_pass.fuse(graph, backend, active.operators, active.min_bytes)
    except Exception as error:  # until its last step, the pass only adds nodes that nothing reads
        logger.info("the fuser failed", exc_info=True)
        warnings.warn(
            f"restride left a compiled graph as it was, since fusing it failed: {error!r}", RuntimeWarning, stacklevel=1
        )
        return
    warming.start_compiling(graph)
    listing.show("a compiled graph", verdicts)


@cache
def _source_digest() -> str:
    """Of all that writes a graph, or that reads what was written."""
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(terms.__file__)]
    return files.digest(repr([path.read_text() for path in paths]))
