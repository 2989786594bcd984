"""Compiles the catalogue's kernels for sm_90, with no GPU, and prints the memory instructions of each as JSON."""

import json
import re
import sys
from dataclasses import replace
from unittest import mock

import triton
import triton.language as tl
from catalogue import BROADCASTS, CATALOGUE, broadcast
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from restride.backends import detect
from restride.dispatch import explain
from restride.kernels.addressing import triton_type
from restride.kernels.emitter import bind
from restride.kernels.structure import Arguments
from restride.planner import make_plan, plan
from restride.runtime import code_cache
from restride.runtime.compiler import COMPILE_OPTIONS


def compile_for_sm90(launch, max_programs):
    bound, views = bind(launch, max_programs), Arguments(launch).pointers
    function = code_cache.load(bound.kernel)
    types = [f"*{getattr(tl, triton_type(dtype)).name}" for dtype in bound.types]
    types = [name.replace("uint", "u").replace("int", "i") for name in types]
    types += [parameter.annotation for parameter in function.params[len(types) :]]
    aligned = {
        (n,): [["tt.divisibility", 16]] for n, name in enumerate(bound.kernel.pointers) if views[name].alignment == 16
    }
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)
    return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": bound.warps, **COMPILE_OPTIONS})


def instructions(entry, arguments, **limits):
    backend, launches = replace(detect.REFERENCE, **entry.limits, **limits), []

    def planned(transfers, *_):
        made = make_plan(transfers, backend, entry.deterministic)
        launches.extend(made.steps)
        return made

    with mock.patch.object(explain, "make_plan", planned):
        explain.explain(entry.function, *arguments)
    assert launches
    ptx = "".join(compile_for_sm90(launch, backend.max_programs).asm["ptx"] for launch in launches)
    return sorted(set(re.findall(r"\b(?:ld|st|atom|red)\.global[\w.:]*|__assertfail|shfl|div\.[su]\d+", ptx)))


def main(variant):
    found, limits = {}, {}
    if variant == "wide":
        plan.INT32_LIMIT, limits = 0, {"max_programs": 1}
    for name, entry in CATALOGUE.items():
        arguments = entry.arguments(device="meta")
        found[name] = instructions(entry, arguments, **limits)
        for kind in BROADCASTS if variant == "broadcast" else ():
            instructions(entry, broadcast(entry, arguments, *kind))
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
