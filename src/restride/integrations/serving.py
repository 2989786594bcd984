"""What every way in does with a request: check it, give it to the fast path, or run it past any open record."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from restride.compiler.arguments import Result
from restride.compiler.pipeline import Config
from restride.diagnostics import record
from restride.diagnostics.rerun import Rerun
from restride.errors import Pending, Refused
from restride.integrations import stand_in
from restride.log import logger
from restride.runtime import bounds, fast_path, settings
from restride.runtime.call import Call
from restride.runtime.request import Request
from restride.runtime.settings import Settings

PyTorch = Callable[..., Tensor] | None  # takes the request's arguments: to stand in, and for a record to run beside


def serve(request: Request, pytorch: PyTorch) -> Result:
    """Raises `Refused`, with nothing written, if the call is for PyTorch."""
    _check(request)
    (args, config), out = request.adapted(), request.written
    by_python, in_place = partial(_by_python, request, args, config, pytorch), out is args[0]
    if config.has_fast_path and may_skip_python(request.settings):
        key = request.operator.name, config, in_place
        result = fast_path.run(key, args if in_place else (*args, out), by_python)
    else:
        result = by_python()
    return result.value if isinstance(result, stand_in.Taken) else request.assembled(result, args)


def by_force(key: Hashable, args: Sequence[Any], function: Callable[[], Result]) -> Result:
    """`function` is a direct call on `args`. If it comes down to serving them, the fast path can do all of it."""
    if settings.is_disabled() or not may_skip_python(settings.forced()):
        return function()
    return fast_path.run(key, args, function, True)


def may_skip_python(active: Settings) -> bool:
    return not (active.checks or (record.OPEN and record.reruns()) or logger.isEnabledFor(logging.DEBUG))


def note_handed_back(name: str, reason: object) -> None:
    logger.debug("%s: pytorch (%s)", name, reason)
    if record.OPEN:
        record.handed_back(name, str(reason))


def _check(request: Request) -> None:
    if request.settings.checks and request.operator.indexed:
        with record.bypass(), contextlib.suppress(Refused):
            request.check()


def _by_python(request: Request, args: Sequence[Any], config: Config, pytorch: PyTorch) -> Result:
    call = request.call(args, config)
    if pytorch and call.launcher.kernels is None and not record.reruns() and stand_in.may_take(request, config):
        try:
            call = call.ready(wait=False)
        except Pending as pending:
            if (result := stand_in.result(request, pytorch)) is not None:
                note_handed_back(request.operator.name, pending)
                return stand_in.Taken(result)
    call = call.ready()
    launch = call.run if call.is_only_launches else _checked(request, call)
    if record.OPEN:
        rerun = pytorch and Rerun(
            partial(_repeated, request),
            pytorch,
            request.args,
            request.kwargs,
            call.out,
            partial(request.assembled, args=args),
        )
        launch = partial(record.served, call, launch, rerun)
    result = launch()
    is_heard = config.has_fast_path and may_skip_python(request.settings) and fast_path.is_listening()
    if is_heard and call.is_repeatable and call.is_only_launches:
        fast_path.served(call.launcher, result)
    return result


def _checked(request: Request, call: Call) -> Callable[[], Tensor]:
    """Any check comes at once, since a record may give the same index to PyTorch first."""
    if call.needs_check and not request.settings.checks:
        with record.bypass():
            bounds.check(call.operator, call.args, call.out, call.launcher.signature.config)
    return record.bypass()(call.run)  # the operators that a back end's replacement calls are PyTorch's own


def _repeated(request: Request, /, *args: Any, **kwargs: Any) -> Callable[[], Tensor]:
    """What is left to do when the call comes again: where the fast path takes it, only its launches."""

    def ready() -> Call:
        _check(request)
        return request.decide().ready()

    request = request._replace(args=args, kwargs=kwargs)
    call = ready()
    is_fast = call.is_repeatable and call.is_only_launches and not request.operator.needs_adapting(*request.arguments())
    return call.run if is_fast else lambda: _checked(request, ready())()
