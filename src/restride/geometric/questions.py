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
IN_WRAPPER = re.compile(
    r"(propagate|edge_updater)('\]|\.__func__)?\.__closure__\[\d\]\.cell_contents$"
)  # of `patching`


def require_unasked(traced: Iterable[CodeType], guards: Iterable[Any]) -> None:
    """Code shows a question that it asks by name. The guards show one that is held in any other way."""
    for code in traced:
        if not (QUESTIONS.isdisjoint(code.co_names + code.co_freevars) or _is_known(Path(code.co_filename))):
            raise Unsupported(f"its {code.co_name} asks whether it is being compiled")
    for guard in guards:
        is_question = guard.has_value and isinstance(guard.value, FunctionType) and guard.value.__name__ in QUESTIONS
        if is_question and guard.name.rpartition(".")[2] not in QUESTIONS and not IN_WRAPPER.search(guard.name):
            raise Unsupported("it asks whether it is being compiled")


def _is_known(file: Path) -> bool:
    folders = (folder for name in KNOWN for folder in sys.modules[name].__path__)
    return any(map(file.is_relative_to, folders)) or bool(GENERATED.fullmatch(file.name))
