"""Building files for the code cache in other processes, many at a time. Imports no torch, and nor does a worker.

Note [Workers]
A compile on a thread would hold the GIL, and a program that waits for the host would crawl. So each worker is a
process, tended by a thread that sleeps. One is started whenever work is waiting and a core is free, and ends once it
has been idle for a while. It is deaf to Ctrl-C, which the program may survive. If the program ends, a worker finishes
the file that it is on, so that even short programs fill the cache, and then ends too.
"""

import contextlib
import itertools
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from restride.runtime import files
from restride.runtime.locks import Lock

MAX_WORKERS = 12  # each takes about 300 MB
IDLE_SECONDS = 15
NICENESS = 5

# The package is made by hand, since its own `__init__` imports torch.
START = """
import sys
package = sys.modules["restride"] = type(sys)("restride")
package.__path__, sys.path[:] = sys.argv[1:2], sys.argv[2:]
from restride.runtime.workers import work
work()
"""


class Build(Future[bytes]):
    """What `make(*args)` gives, from `path` if it is there, and else from a worker, which leaves it there."""

    def __init__(self, path: Path | None, make: Callable[..., bytes], *args: Any) -> None:
        super().__init__()
        self.task, self.claim = (path, make, args), threading.Lock()
        if path and (content := files.unsealed(path)) is not None:
            self.set_result(content)
        else:
            _pool.add(self, is_urgent=False)

    def hurry(self) -> None:
        """Someone is about to wait for it."""
        if not (self.done() or self.claim.locked()):
            _pool.add(self, is_urgent=True)


class Pool:
    def __init__(self) -> None:
        self._queue: queue.PriorityQueue[tuple[bool, int, Build]] = queue.PriorityQueue()
        self._numbers, self._lock = itertools.count(), Lock()
        self._threads = self._unfinished = 0

    def add(self, build: Build, is_urgent: bool) -> None:
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "")  # torchrun's, which share the machine
        cores = len(os.sched_getaffinity(0)) // (int(ranks) if ranks.isdigit() and int(ranks) else 1)
        with self._lock:
            self._queue.put((not is_urgent, next(self._numbers), build))
            self._unfinished += not is_urgent  # an urgent one is in the queue twice
            if self._threads >= min(self._unfinished, max(cores, 2), MAX_WORKERS):
                return
            self._threads += 1
        try:
            threading.Thread(target=self._tend_deafly, name="restride worker", daemon=True).start()
        except RuntimeError:  # as Python exits
            self._tend(0)

    def _tend_deafly(self) -> None:
        """A Ctrl-C that came to this thread would not wake the main one."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        self._tend(IDLE_SECONDS)

    def _tend(self, patience: float) -> None:
        with contextlib.ExitStack() as stack:
            worker = None
            while build := self._next(patience):
                try:
                    worker = worker or stack.enter_context(_worker())
                    worker.send(build.task)
                    outcome = worker.recv()
                except Exception as error:  # or whoever waits for the build would do so for ever
                    outcome, worker = f"a worker failed: {error!r}", None
                    stack.close()
                with self._lock:
                    self._unfinished -= 1
                if isinstance(outcome, str):
                    build.set_exception(OSError(outcome))
                else:
                    build.set_result(outcome)

    def _next(self, patience: float) -> Build | None:
        while True:
            try:
                *_, build = self._queue.get(timeout=patience)
            except queue.Empty:
                with self._lock:
                    if self._queue.empty():
                        self._threads -= 1
                        return None
            else:
                if build.claim.acquire(blocking=False):
                    return build


@contextlib.contextmanager
def _worker() -> Iterator["Connection[Any, Any]"]:
    ours, theirs = Pipe()
    command = [sys.executable, "-c", START, str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)]
    quiet = subprocess.DEVNULL
    with ours:
        with theirs:
            process = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=quiet, stderr=quiet, start_new_session=True
            )
        try:
            yield ours
        finally:
            process.kill()  # a forked child may hold the pipe open
            process.wait()


def work() -> None:
    """A worker's life. A failure is sent as text."""
    os.nice(NICENESS)
    program = Connection(sys.stdin.fileno())
    with contextlib.suppress(EOFError, ConnectionError):
        while program.poll(2 * IDLE_SECONDS):
            path, make, args = program.recv()
            try:
                outcome: bytes | str = _built(path, make, args)
            except Exception as error:
                outcome = str(error) or type(error).__name__
            program.send(outcome)


def compiled_library(command: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory() as workshop:
        draft = Path(workshop, "library.so")
        done = subprocess.run([*command, "-o", draft], capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line]
            raise OSError(errors[0] if errors else f"it ended with status {done.returncode}")
        return draft.read_bytes()


def _built(path: Path | None, make: Callable[..., bytes], args: Sequence[Any]) -> bytes:
    if path is None:
        return make(*args)
    with files.alone_with(path):
        if (content := files.unsealed(path)) is None:
            content = make(*args)
            with contextlib.suppress(OSError):  # the cache may be read-only, full or gone
                files.store(path, files.sealed(content))
        return content


def _start_afresh() -> None:
    """A forked child has none of the threads. Those who hold a `Build` must forget it too."""
    global _pool
    _pool = Pool()


_pool = Pool()
os.register_at_fork(after_in_child=_start_afresh)
