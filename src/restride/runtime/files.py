"""Files that many processes share: written whole, and trusted only if whole and private. Imports no torch."""

import contextlib
import fcntl
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

LOCKS = "restride_locks"
SEAL_BYTES = hashlib.sha256().digest_size


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def is_private(path: Path) -> bool:
    """Whether only this user, or root, can have written it."""
    status = path.stat()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def store(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError):
        if path.read_bytes() == content and is_private(path):
            return
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def sealed(content: bytes) -> bytes:
    """With its hash at the end, where no loader of libraries looks."""
    return content + hashlib.sha256(content).digest()


def unsealed(path: Path) -> bytes | None:
    """None if the file is missing, damaged, or open to others."""
    with contextlib.suppress(OSError):
        if is_private(path) and (stored := path.read_bytes()) == sealed(stored[:-SEAL_BYTES]):
            return stored[:-SEAL_BYTES]
    return None


@contextlib.contextmanager
def alone_with(path: Path) -> Iterator[None]:
    """The ranks of a job start together, and one build of a file is enough. The lock dies with its process."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # the folder may be read-only, or on a file system without locks
            stack.callback(os.close, descriptor := os.open(path.with_name(LOCKS), os.O_RDWR | os.O_CREAT, 0o600))
            fcntl.lockf(descriptor, fcntl.LOCK_EX, 1, int(digest(path.name)[:7], 16))  # a byte for each file
        yield
