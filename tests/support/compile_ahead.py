"""Compiles the catalogue's kernels for a GPU that is not there, and prints what each entry's are made of as JSON.

The runtime's own code does it, with a stand-in for Triton's driver.
"""

import argparse
import contextlib
import json
import re
import warnings
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import triton
from cards import CARDS
from catalogue import BROADCASTS, CATALOGUE, FULL_SIZE, FUSED, GROUPED, broadcast
from harness import planned
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from restride.backends import nvidia, shipped
from restride.codegen import step
from restride.runtime import loader

TARGETS = {
    **{name: GPUTarget("cuda", 10 * card.major + card.minor, 32) for name, card in CARDS.items()},
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}
INSTRUCTIONS = re.compile(
    r"\b(?:ld|st|atom|red)\.global[\w.:]*|__assertfail|shfl|\b(?:global|buffer|flat)_[a-z]+_\w+|s_trap"
)
DIVISION = re.compile(r"div\.[su]\d+")


class Typed(Exception):
    """The front end has accepted the kernel, which is where the interpreter's leniency would show."""


def front_end_only(*args, make_ir=ASTSource.make_ir):
    make_ir(*args)
    raise Typed


def build(launch, backend, whole, seen={}):  # noqa: B006
    key = launch.kernel, whole
    if key not in seen:
        seen[key] = None
        stages = contextlib.nullcontext() if whole else mock.patch.object(ASTSource, "make_ir", front_end_only)
        with stages, contextlib.suppress(Typed):
            seen[key] = loader.warmed_up(launch.kernel, launch.scalars, backend.device_asserts)[2]
    return seen[key] if whole else None


def main(options):
    warnings.filterwarnings("error", category=UserWarning, module="triton")
    target, base = TARGETS[options.target], shipped(options.profile)
    base = base.with_warp_size(target.warp_size) if target.backend == "hip" else base
    base = nvidia.on_card(base, CARDS[options.target]) if options.profile == "nvidia" else base
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    if options.variant == "wide":
        step.INT32_LIMIT, base = 0, replace(base, max_programs=1)
    found, built = {}, set()
    for number, (name, entry) in enumerate((FULL_SIZE | CATALOGUE | FUSED | GROUPED).items()):
        if options.only and name not in options.only:
            continue
        kinds = BROADCASTS if options.everything else BROADCASTS[number % 4 :: 4]
        backend, arguments = base.updated(**entry.limits), entry.arguments(device="meta")
        if not backend.float64 and "float64" in str(getattr(arguments[0], "dtype", "")):
            continue
        calls = (
            [broadcast(entry, arguments, *kind) for kind in kinds]
            if options.variant == "broadcast" and name not in GROUPED
            else [arguments]
        )
        own = found[name] = {"built": [], "dividing": [], "instructions": [], "shared_bytes": 0, "whole": True}
        own["votes"] = 0
        for own_step, launch in (
            one for call in calls for one in planned(entry.function, call, backend, entry.deterministic)
        ):
            first = own_step.name not in built and options.variant == "narrow"
            whole = options.everything or first or name in (*options.whole, *options.only)
            own["whole"] &= whole
            if whole or not options.quick:
                kernel = build(launch, backend, whole)
            if whole:
                built.add(own_step.name)
                # That would hold offsets in 32 bits, and a remembered kernel may get a larger tensor.
                assert "pointer_range" not in kernel.asm["ttir"]
                own["built"].append(own_step.name)
                text = kernel.asm["ptx" if target.backend == "cuda" else "amdgcn"]
                own["instructions"] = sorted({*own["instructions"], *INSTRUCTIONS.findall(text)})
                own["votes"] = max(own["votes"], text.count("vote.sync.ballot"))
                if DIVISION.search(text):
                    own["dividing"].append(own_step.name)
                if target.backend == "cuda":
                    taken = re.search(r"\.entry [^(]*\(([^)]*)\)", text)[1].count(".param ")
                    assert taken <= len(kernel.src.fn.arg_names) + len(loader.SPARE_ARGUMENTS)
                own["shared_bytes"] = max(own["shared_bytes"], kernel.metadata.shared)
    print(json.dumps({"triton": triton.__version__, "entries": found}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="By default: each schedule's first kernel, and the others' front end.")
    parser.add_argument("profile")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--variant", choices=("narrow", "wide", "broadcast"), default="narrow")
    parser.add_argument("--whole", nargs="*", default=(), help="entries to compile to the end too")
    parser.add_argument("--only", nargs="*", default=(), help="compile these to the end, and no others")
    parser.add_argument("--quick", action="store_true", help="skip the others")
    parser.add_argument("--everything", action="store_true", help="compile every kernel to the end")
    main(parser.parse_args())
