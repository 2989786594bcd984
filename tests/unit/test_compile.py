"""The interpreter accepts more than a compiler does, so every schedule is also built for GPUs that are not there."""

import json
import re
from pathlib import Path

import pytest
from cards import CARDS
from catalogue import CATALOGUE, FUSED, GROUPED
from harness import ROOT, python

import restride

SCHEDULES = {step for entry in (CATALOGUE | FUSED | GROUPED).values() for step in entry.schedule.split("+") if step}
VECTORISED = ["flat_vectors", "flat_gather_vectors", "rows", "blocked", "broadcast", "transposing", "batched_vectors"]
VECTORISED += ["transposing_concat", "shared_memory_shared_index", "segments_dense", "segments_in_chunks"]
VECTORISED += ["two_indices", "transposing_short_axes", "rolled_vectors", "padded_vectors", "packed_rows"]
VECTORISED += ["unpacked_rows", "writes_rows", "fused_rows", "flat_concat_vectors"]
WITH_PTX = {"radix_count", "radix_place", "table_scatter", "merge_tables", "packed_gather", "realigned_transpose"}
WITH_TABLES = {"batched_concat", "interleaved_concat", "strided_concat"}  # which find their divisors on the device
CHECKED = ("masked_scatter", "repeat_interleave")  # beside those with an index
OLD_TRITON = ROOT / ".venv/triton-3.0/bin/python"
with_old_triton = pytest.mark.skipif(not OLD_TRITON.exists(), reason="`make triton-3.0` sets it up")


@pytest.fixture
def compiled(request):
    def run(*arguments, **settings):
        everything = ["--everything"] * request.config.getoption("full")
        script = ROOT / "tests/support/compile_ahead.py"
        done = python(script, *arguments, *everything, TRITON_INTERPRET=None, **settings)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        entries = found["entries"]
        return entries, {schedule for entry in entries.values() for schedule in entry["built"]}, found["triton"]

    return run


def uses(entry, pattern):
    return any(re.match(pattern, instruction) for instruction in entry["instructions"])


def assert_checks_only_what_it_must(entries, trap):
    whole = [name for name in CATALOGUE if entries[name]["whole"]]
    assert len(whole) > 5
    for name in whole:
        entry = CATALOGUE[name]
        assert uses(entries[name], trap) == bool(entry.index_position or entry.operator in CHECKED), name


@pytest.mark.parametrize("offsets", ["narrow", "wide"])
def test_sm_90_gets_asserts_and_wide_accesses(offsets, compiled):
    vectorised = VECTORISED[:: 1 if offsets == "narrow" else 3]
    entries, built, _ = compiled("nvidia", "sm_90", "--variant", offsets, "--whole", *vectorised)
    assert offsets == "wide" or built == SCHEDULES
    assert_checks_only_what_it_must(entries, "__assertfail")
    dividing = {step for entry in entries.values() for step in entry["dividing"]}
    assert offsets == "wide" or dividing <= WITH_TABLES | {"overlap_sum"}  # which divides once for many taps
    for name in vectorised:
        assert all(uses(entries[name], rf"{access}\..*(v4\.b32|v2\.b64)") for access in ("ld", "st")), name
    assert not any(uses(entries[name], "shfl") for name in CATALOGUE if name.startswith("shared_memory"))


def test_each_thread_votes_for_one_element(compiled):
    """In any other layout it would vote several times; see Note [Inline PTX]."""
    entries, _, _ = compiled("nvidia", "sm_90", "--only", "table_merging_lanes", "segments_of_long_digits")
    # Turns, times the bits of a key and one for being live.
    assert (entries["table_merging_lanes"]["votes"], entries["segments_of_long_digits"]["votes"]) == (1 * 8, 2 * 10)


@pytest.mark.slow
def test_every_schedule_compiles_with_broadcast_operands(compiled):
    assert compiled("nvidia", "sm_90", "--variant", "broadcast")[0].keys() >= CATALOGUE.keys()


@pytest.mark.parametrize(
    ("profile", "target"),
    [
        ("nvidia", "sm_75"),
        *(pytest.param("nvidia", target, marks=pytest.mark.slow) for target in ("sm_80", "sm_86", "sm_89", "sm_120")),
        ("amd", "gfx942"),
        pytest.param("amd", "gfx1100", marks=pytest.mark.slow),
    ],
)
def test_every_schedule_compiles_for(profile, target, compiled):
    entries, built, _ = compiled(profile, target, "--quick", "--whole", "long_fibers", "wide_transpose")
    assert built == (SCHEDULES if profile == "nvidia" else SCHEDULES - WITH_PTX)
    assert_checks_only_what_it_must(entries, "__assertfail|s_trap")
    assert max(entry["shared_bytes"] for entry in entries.values()) <= 64 << 10


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_what_depends_on_the_card_compiles_for(target, compiled):
    entries, _, _ = compiled("nvidia", target, "--only", "atomics_rows", "long_fibers", "flat_scalars")
    assert uses(entries["atomics_rows"], r"(atom|red)\..*\.v4\.f32") == (target == "sm_120")
    assert 0 < entries["long_fibers"]["shared_bytes"] <= CARDS[target].shared_memory_per_block_optin // 2


@with_old_triton
@pytest.mark.parametrize(
    ("profile", "own"),
    [("metax", {"row_loop_gather", "tiled_gather", "atomic_scatter"}), ("kunlunxin", {"persistent_move"})],
)
def test_triton_3_0_compiles_what_the_older_stacks_get(profile, own, compiled):
    in_chunks = "segments_by_column_in_chunks", "fused_narrow_heads"
    entries, built, version = compiled(profile, "sm_80", "--whole", *in_chunks, executable=OLD_TRITON)
    assert version == "3.0.0" and built >= own | {
        "segmented_reduce",
        "radix_histogram",
        "index_scan_scatter",
        "compact",
        "tiled_transpose",
        "window_sum",
    }
    assert any(uses(entry, "atom|red") for entry in entries.values()) == (profile == "metax")


@with_old_triton
@pytest.mark.slow
def test_triton_3_0_compiles_broadcast_operands(compiled):
    entries, _, version = compiled("metax", "sm_80", "--variant", "broadcast", executable=OLD_TRITON)
    assert version == "3.0.0" and entries.keys() >= FUSED.keys()


def test_the_catalogue_reaches_every_schedule():
    folder = Path(restride.__file__).with_name("schedules")
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    kernels, aliases = (
        re.findall(r"@kernel\ndef (\w+)", source),
        re.findall(r'(?:move_step\(\s*|Encoding\(|alias=)"(\w+)"', source),
    )
    assert {*kernels, *aliases} - {"fill", "copy", "gather", "stack", "integer_scatter"} == SCHEDULES
