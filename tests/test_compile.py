"""The interpreter accepts more than the compiler does, so every schedule is also built for sm_90."""

import json
import re
from pathlib import Path

import pytest
from catalogue import CATALOGUE
from harness import python

import restride

VECTORISED = ["strided_vectors", "strided_lookup_vectors", "rows", "slabs", "repeated", "transposing", "table_vectors"]
VECTORISED += ["transposing_join", "staged_shared_index", "segments_dense", "segments_in_chunks", "writes_rows"]
VECTORISED += [
    "two_indices",
    "transposing_short_axes",
    "rolled_vectors",
    "padded_vectors",
    "packed_rows",
    "unpacked_rows",
]
CHECKED = ("masked_scatter", "repeat_interleave")  # beside those with an index


@pytest.mark.parametrize("offsets", ["narrow", "wide"])
def test_every_schedule_compiles_with_asserts_and_wide_accesses(offsets):
    done = python(Path(__file__).with_name("compile_ahead.py"), offsets, TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr
    compiled = json.loads(done.stdout)
    for name, entry in CATALOGUE.items():
        assert ("__assertfail" in compiled[name]) == bool(entry.index_position or entry.operator in CHECKED), name
        assert offsets == "wide" or not any(found.startswith("div") for found in compiled[name]), name
    for name in VECTORISED:
        for access in ("ld", "st"):
            assert any(re.match(rf"{access}\..*(v4\.b32|v2\.b64)", found) for found in compiled[name]), (
                name,
                compiled[name],
            )
    assert not any("shfl" in compiled[name] for name in CATALOGUE if name.startswith("staged"))


def test_every_schedule_compiles_with_broadcast_operands():
    done = python(Path(__file__).with_name("compile_ahead.py"), "broadcast", TRITON_INTERPRET=None)
    assert done.returncode == 0, done.stderr


def test_the_catalogue_reaches_every_schedule():
    planner = "".join(path.read_text() for path in Path(restride.__file__).with_name("planner").glob("*.py"))
    planned = set(re.findall(r'(?:Launch\(\s*|over\(\s*|schedule=)"(\w+)"', planner))
    assert planned == {step for entry in CATALOGUE.values() for step in entry.schedule.split("+")}
