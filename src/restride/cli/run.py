"""`restride run`: an unmodified program with restride on, and then its table."""

import argparse
import atexit
import contextlib
import json
import os
import runpy
import sys
import zipfile
from pathlib import Path
from types import ModuleType, TracebackType

import restride
from restride.cli import setting
from restride.cli.errors import UserError, check_output
from restride.diagnostics.record import Record
from restride.runtime.settings import is_disabled

OUR_FRAMES = (__file__, runpy.__file__, "<frozen runpy>")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [args ...]"
    parser.description = "Run a program with restride on, and end with a table of its calls on stderr."
    names = {"type": lambda text: text.split(","), "action": "extend", "metavar": "NAME[,NAME]"}
    parser.add_argument("--include", help="the operators to serve", **names)  # type: ignore[arg-type]
    parser.add_argument("--exclude", help="operators to leave to PyTorch", **names)  # type: ignore[arg-type]
    parser.add_argument("--min-bytes", type=int, metavar="N", help="smaller calls go to PyTorch; 0 serves every call")
    parser.add_argument("--check", choices=("assert", "raise"), default="assert", help="raise: IndexError for bad ids")
    setting.add_backend(parser)
    parser.add_argument("--no-fuse", action="store_true", help="fuse neither PyG's layers nor compiled graphs")
    parser.add_argument("--verify", action="store_true", help="also run PyTorch, and report the first difference")
    parser.add_argument("--compare", action="store_true", help="time each served call both ways")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the table; each rank has its own file")
    parser.add_argument("--force", action="store_true", help="replace that file if it exists")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    # argparse ends a remainder at "--", and gives the next one what follows.
    words = [*(options.module or ()), *options.script]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UserError("run needs a script, or -m and a module")
    if options.module is None and not os.path.exists(words[0]):
        raise UserError(f"cannot run {words[0]}: there is no such file")
    rank = os.environ.get("RANK") if os.environ.get("WORLD_SIZE", "1") != "1" else None
    path = options.json and options.json.absolute()  # the program may change the folder
    if path and rank and not path.is_dir():
        path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
    # After a restart, torchrun's workers find the files of their own first attempt.
    check_output(path, options.force or os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0")
    try:
        restride.enable(
            include=options.include,
            exclude=options.exclude,
            min_bytes=options.min_bytes,
            check=options.check,
            backend=options.backend,
            fuse=not options.no_fuse,
        )
    except ValueError as error:
        raise UserError(str(error)) from None

    # The table comes after the program's threads and its own exit handlers.
    blocks = contextlib.ExitStack()
    calls = blocks.enter_context(restride.record(verify=options.verify, compare=options.compare))
    atexit.register(_finish, blocks, calls, path, rank, os.getpid())
    return _run_as_main(words, is_module=options.module is not None)


def _run_as_main(words: list[str], is_module: bool) -> int:
    sys.argv = words
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0]))
    try:
        if is_module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        elif os.path.isdir(words[0]) or zipfile.is_zipfile(words[0]):
            runpy.run_path(words[0], run_name="__main__")
        else:  # `run_path` would leave `__file__` relative, and take `__main__` away before the program's threads end
            main = sys.modules["__main__"] = ModuleType("__main__")
            main.__file__ = os.path.abspath(words[0])
            exec(compile(Path(words[0]).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        frames: TracebackType | None = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in OUR_FRAMES:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _finish(blocks: contextlib.ExitStack, calls: Record, path: Path | None, rank: str | None, process: int) -> None:
    if os.getpid() != process:  # a forked child is leaving
        return
    blocks.close()
    lines = [
        f"restride{f' on rank {rank}' if rank else ''}",
        "RESTRIDE_DISABLE is set." if is_disabled() else str(calls),
    ]
    try:
        if path:
            path.write_text(json.dumps(calls.as_json(), indent=1) + "\n")
    except OSError as error:
        lines.append(f"restride: cannot write {path}: {error.strerror}")
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed or replaced either
        sys.stdout.flush()
    with contextlib.suppress(OSError):  # in one write, so that the ranks' tables do not mix
        os.write(2, "\n".join(["", *lines, ""]).encode())
