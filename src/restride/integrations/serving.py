"""What every way in does with a request: check it, make it ready, and run it past any open record."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from restride.diagnostics import record
from restride.diagnostics.rerun import Rerun
from restride.errors import Refused
from restride.log import logger
from restride.runtime import bounds
from restride.runtime.call import Call
from restride.runtime.request import Request


def ready(request: Request) -> Call:
    """Raises `Refused`, with nothing written, if the call is for PyTorch."""
    if request.settings.checks and request.operator.indexed:
        with record.bypass(), contextlib.suppress(Refused):
            request.check()
    return request.decide().ready()


def run(request: Request, call: Call, pytorch: Callable[..., Tensor] | None) -> Tensor:
    """`pytorch` takes the request's arguments, for a record to run beside it."""
    launch = call.run if call.is_only_launches else _checked(request, call)
    if not record.OPEN:
        return launch()
    rerun = pytorch and Rerun(partial(_repeated, request), pytorch, request.args, request.kwargs, call.out)
    return record.served(call, launch, rerun)


def note_handed_back(name: str, reason: object) -> None:
    logger.debug("%s: pytorch (%s)", name, reason)
    if record.OPEN:
        record.handed_back(name, str(reason))


def _checked(request: Request, call: Call) -> Callable[[], Tensor]:
    """Any check comes at once, since a record may give the same index to PyTorch first."""
    if call.needs_check and not request.settings.checks:
        with record.bypass():
            bounds.check(call.operator, call.args, call.out, call.launcher.signature.config)
    return record.bypass()(call.run)  # the operators that a back end's replacement calls are PyTorch's own


def _repeated(request: Request, /, *args: Any, **kwargs: Any) -> Callable[[], Tensor]:
    """What is left to do when the call comes again: where the fast path takes it, only its launches."""
    request = request._replace(args=args, kwargs=kwargs)
    call = ready(request)
    is_fast = call.is_repeatable and call.is_only_launches and not request.settings.forced
    return call.run if is_fast else lambda: _checked(request, ready(request))()
