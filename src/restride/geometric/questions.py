"""A trace answers yes when asked whether it is being compiled. Only code whose answer we have read may ask."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from restride.errors import Unsupported

QUESTIONS = {"is_compiling", "is_dynamo_compiling", "is_exporting"}
# PyG then skips its hooks and its extensions, which `calls` allows for.
KNOWN = ("torch", "torch_geometric", "restride")
GENERATED = re.compile(r".+_(propagate|edge_updater)_\w{8}\.py")  # by PyG, for each class of layer


def require_unasked(traced: Iterable[CodeType], guards: Iterable[Any]) -> None:
    """The guards give any other names that the questions go by."""
    functions = (guard for guard in guards if guard.has_value and isinstance(guard.value, FunctionType))
    aliases = (re.findall(r"\w+", guard.name)[-1] for guard in functions if guard.value.__name__ in QUESTIONS)
    names = QUESTIONS.union(aliases)
    for code in traced:
        if not (names.isdisjoint(code.co_names) or _is_known(Path(code.co_filename))):
            raise Unsupported(f"its {code.co_name} asks whether it is being compiled")


def _is_known(file: Path) -> bool:
    folders = (folder for name in KNOWN for folder in sys.modules[name].__path__)
    return any(map(file.is_relative_to, folders)) or bool(GENERATED.fullmatch(file.name))
