"""What the commands refuse."""

from pathlib import Path


class UserError(Exception):
    """Something for the user to put right: printed as one line, with no traceback."""


def check_output(path: Path | None, force: bool) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise UserError(f"cannot write {path}: it must name a file in a folder that exists")
    if path and path.exists() and not force:
        raise UserError(f"{path} exists; --force replaces it")
