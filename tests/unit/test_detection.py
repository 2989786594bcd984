"""Detection, against stand-ins for each vendor's build of torch, its packages and its tools."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
from cards import CARDS
from harness import python

from restride.backends import Backend, detect, registry

CUDA = torch.device("cuda", 0)


def forget():
    registry.known.cache_clear(), detect._present.cache_clear(), detect.forget()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives the names of the process's back end, and the device's profile."""

    def build(chip, torch_version="2.9.0", cuda="12.8", hip=None, package=None, tool=None, count=1, **properties):
        def started(*_):
            raise AssertionError("the driver was started")

        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch, "__version__", torch_version)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        for name in ("get_device_name", "get_device_properties", "is_available"):
            monkeypatch.setattr(torch.cuda, name, started)
        if package:
            monkeypatch.setitem(sys.modules, package, ModuleType(package))
        if tool:
            (tmp_path / tool).touch(mode=0o755)
        forget()
        assert (detect.current() is None) == (count == 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: chip)
        found = SimpleNamespace(**{**vars(CARDS["sm_90"]), "L2_cache_size": 8 << 20, **properties})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        return detect.for_device(CUDA)

    yield build
    monkeypatch.undo()
    forget()


@pytest.mark.parametrize(
    ("chip", "stack", "name"),
    [
        ("NVIDIA H100 80GB HBM3", {}, "nvidia"),
        ("Tesla T4", {}, "nvidia"),
        ("AMD Instinct MI300X", {"cuda": None, "hip": "6.4"}, "amd"),
        ("MetaX C550", {"torch_version": "2.8.0+metax3.3.0.2"}, "metax"),
        ("MetaX C500", {"tool": "mx-smi"}, "metax"),
        ("GPU", {"package": "torch_xmlir"}, "kunlunxin"),
        ("GPU", {"tool": "xpu-smi"}, "kunlunxin"),
        ("NVIDIA A100", {"tool": "xpu-smi"}, "nvidia"),
        ("NVIDIA A100", {"tool": "mx-smi"}, "nvidia"),
        ("AMD Radeon", {"cuda": None, "hip": "6.4", "tool": "xpu-smi"}, "amd"),
        ("Some Other BI-V150", {}, "generic"),
        ("Some Other", {"cuda": None}, "generic"),
    ],
)
def test_each_stack_gets_its_profile(chip, stack, name, machine):
    backend = machine(chip, **stack)
    assert (backend.name, backend.device_type, backend.dispatch_key) == (name, "cuda", "CUDA")
    assert (backend.toolchain.driver is not None, backend.stream is not None) == (
        name == "nvidia",
        name in ("nvidia", "amd"),
    )
    assert detect.for_device(torch.device("cpu")) is None


def test_no_device_is_no_back_end(machine):
    assert machine("", count=0, torch_version="2.8.0+metax", package="torch_xmlir") is None


@pytest.mark.parametrize(("size", "max_warps"), [(64, 16), (32, 32)])
def test_amd_takes_the_chips_warps_and_cache(size, max_warps, machine):
    backend = machine("AMD", cuda=None, hip="6.4", warp_size=size, L2_cache_size=6 << 20)
    assert (backend.warp_size, backend.max_warps, backend.cache_bytes) == (size, max_warps, 6 << 20)


@pytest.mark.parametrize(
    ("card", "cache_mib", "vector_atomics", "gather_kib", "gather_warps", "busy_programs"),
    [
        ("sm_75", 4, False, 32, 32, 156),
        ("sm_80", 20, False, 64, 32, 419),
        ("sm_86", 6, False, 32, 16, 319),
        ("sm_89", 48, False, 32, 16, 225),
        ("sm_90", 25, True, 64, 32, 512),
        ("sm_120", 96, True, 32, 16, 660),
    ],
)
def test_nvidia_is_fitted_to_the_card(
    card, cache_mib, vector_atomics, gather_kib, gather_warps, busy_programs, machine
):
    backend = machine("NVIDIA", **vars(CARDS[card]))
    assert (backend.cache_bytes >> 20, bool(backend.hardware.vector_atomic_types)) == (cache_mib, vector_atomics)
    assert (backend.gather_bytes >> 10, backend.gathers.warps) == (gather_kib, gather_warps)
    assert backend.hardware.busy_programs == busy_programs


def test_the_shipped_profile_is_an_h100s(machine):
    assert vars(machine("NVIDIA", **vars(CARDS["sm_90"]))) == vars(registry.shipped("nvidia"))


def test_a_forced_profile_runs_on_the_device_that_is_there(machine, monkeypatch):
    monkeypatch.setenv("RESTRIDE_BACKEND", "MThreads")
    backend = machine("NVIDIA H100")
    assert (backend.name, backend.device_type, backend.dispatch_key) == ("mthreads", "cuda", "CUDA")
    assert backend.preferences.atomic_tiles and not backend.float64
    with detect.choosing("nvidia"):
        assert detect.for_device(CUDA).cache_bytes == 4 << 20


def test_a_forced_profile_is_not_second_guessed(machine, monkeypatch):
    monkeypatch.setenv("RESTRIDE_BACKEND", "nvidia")
    backend = machine("A chip of another name")
    assert (backend.name, backend.float64, backend.max_warps) == ("nvidia", True, 32) and backend.toolchain.driver


def test_an_unknown_name_in_the_variable_says_so(machine, monkeypatch):
    monkeypatch.setenv("RESTRIDE_BACKEND", "intel")
    with pytest.raises(ValueError, match="RESTRIDE_BACKEND: unknown back end 'intel'; there are: amd, "):
        machine("NVIDIA H100")


def test_a_broken_back_end_is_skipped_with_a_warning(machine, monkeypatch):
    def broken():
        raise OSError("libchip.so is missing")

    loads = {"a": broken, "b": lambda: 3, "c": lambda: Backend(name="chip", is_present=broken)}
    entries = [SimpleNamespace(name=name, value=f"package_{name}", load=load) for name, load in loads.items()]
    monkeypatch.setattr(registry, "entry_points", lambda group: entries)
    with pytest.warns(RuntimeWarning) as caught:
        assert machine("NVIDIA H100").name == "nvidia"
    texts = ["package_a: OSError", "it is a int, not", "could not look for chip"]
    assert all(text in str(warning.message) for text, warning in zip(texts, caught, strict=True))


def test_an_added_back_end_outranks_a_shipped_one_of_its_name(machine, monkeypatch):
    own = Backend(name="metax", is_present=lambda: True, device_asserts=True)
    monkeypatch.setattr(registry, "entry_points", lambda group: [SimpleNamespace(name="metax", load=lambda: own)])
    assert machine("MetaX C550", torch_version="2.8.0+metax") is own


# A device's name can be given to PrivateUse1 only once in a process.
PACKAGE = """
import sys, types, torch
torch.utils.rename_privateuse1_backend("{0}")
torch._register_device_module("{0}", sys.modules[__name__])
device_count, is_available, current_device = lambda: 1, lambda: True, lambda: 0
get_device_name = lambda device: "S80"
get_device_properties = lambda device: types.SimpleNamespace(multi_processor_count=32)
get_device_capability = lambda device: ({1}, 1)
"""
SCRIPT = """
import torch, restride
{1}
from restride.backends import detect
restride.enable()
backend = detect.for_device(torch.device("{0}", 0))
print(backend.name, backend.warp_size, torch._C._dispatch_has_kernel_for_dispatch_key("aten::flip", "PrivateUse1"))
"""


@pytest.mark.parametrize(
    ("device", "major", "line", "found"),
    [
        ("musa", 2, "", "mthreads 128 True"),
        ("musa", 3, "", "mthreads 32 True"),
        ("npu", 2, "import torch_npu", "generic 32 True"),
    ],
)
def test_a_private_device_gets_its_overrides(device, major, line, found, tmp_path):
    (tmp_path / f"torch_{device}.py").write_text(PACKAGE.format(device, major))
    done = python("-c", SCRIPT.format(device, line), cwd=tmp_path, TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.strip() == found, done.stderr
