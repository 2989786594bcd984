"""Kunlunxin's XPU: 12 clusters of 64 cores. Its atomics are reported to lose updates, so none is used."""

import importlib.util
import shutil
import sys

from restride.backends.nvidia import has_cuda_device, is_imitation
from restride.backends.profile import Backend, Hardware, Preferences, Toolchain

CLUSTERS, CORES = 12, 64


def is_own_torch() -> bool:
    return "torch_xmlir" in sys.modules or importlib.util.find_spec("torch_xmlir") is not None


PROFILE = Backend(
    name="kunlunxin",
    is_present=lambda: (is_own_torch() or shutil.which("xpu-smi") is not None) and has_cuda_device(),
    # Intel has a tool of the same name.
    fit=lambda backend, device: backend if is_own_torch() or is_imitation(device) else None,
    # Without these, its Triton ignores a load's `other` and a store's mask.
    toolchain=Toolchain(compile_environment={"TRITONXPU_OTHER_SIM": "1", "TRITONXPU_STORE_MASK_SIM": "1"}),
    max_warps=16,
    max_programs=CLUSTERS,  # its grid may be longer, but a cluster runs one program at a time
    max_pointer_inputs=4,
    hardware=Hardware(busy_programs=CLUSTERS),
    preferences=Preferences(persistent_block=8192),
).with_warp_size(CORES)  # its Triton says 1, but tiles are better shaped to a cluster
