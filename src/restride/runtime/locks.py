"""A lock that a fork does not leave locked."""

import os
import threading
import weakref

_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Re-entrant. A forked child gets it free, since the thread that held it is not there to let go."""

    def __init__(self) -> None:
        self._inner = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._inner.acquire()

    def __exit__(self, *_: object) -> None:
        self._inner.release()


def _free_all() -> None:
    for lock in _locks:
        if lock._inner.acquire(blocking=False):  # free, or held by the thread that forked
            lock._inner.release()
        else:
            lock._inner = threading.RLock()


os.register_at_fork(after_in_child=_free_all)
