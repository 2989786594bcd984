"""Telling people what became of each reduction in a graph."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from restride.backends import detect

if TYPE_CHECKING:
    from restride.fuser.graph_pass import Verdict


def is_wanted() -> bool:
    return detect.is_set("RESTRIDE_LIST_FUSIONS")


def show(place: str, verdicts: Sequence["Verdict"]) -> None:
    if verdicts and is_wanted():
        print(f"restride: reductions in {place}", *map(_line, verdicts), sep="\n  ", file=sys.stderr)


def _line(verdict: "Verdict") -> str:
    """With the user's innermost line, if it was traced, and else a library's."""
    frames = re.findall(r'File "(.+)", line (\d+)', verdict.node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if "-packages/" not in frame[0]] or frames
    place = "".join(f" ({Path(path).name}:{line})" for path, line in frames[-1:])
    return f"{verdict.outcome:<8} {verdict.node.name}{place}: {verdict.detail}"
