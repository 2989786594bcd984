"""The suite runs on a GPU if there is one, and otherwise on the same kernels under Triton's interpreter.

Tests marked `profiles` also run under each other vendor's profile; without `--full`, a fixed share of those cases does.
The interpreter then also leaves out those marked `slow`, and most of those marked `sampled`.
"""

import fcntl
import os
import tempfile
import zlib
from collections import Counter

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if INTERPRETED := os.environ.get("TRITON_INTERPRET") == "1":
    import quick_interpreter

    quick_interpreter.install()

if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share it, and so build the fast path once
    _cache = tempfile.TemporaryDirectory(prefix="restride-tests-")
    os.environ["RESTRIDE_CACHE_DIR"] = os.environ["RESTRIDE_TUNING_DIR"] = _cache.name
os.environ.pop("RESTRIDE_BACKEND", None)
os.environ["RESTRIDE_WAIT"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for models in deterministic mode
torch.set_num_threads(1)
pytest.register_assert_rewrite("harness")

PROFILES = ("amd", "metax", "mthreads", "kunlunxin", "generic")
ONE_IN = 128  # of the cases under each of those


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, under every profile")


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "profiles" in marks and "own_profile" not in marks:
        others = [pytest.param(name, id=f"as_{name}", marks=pytest.mark.forced) for name in PROFILES]
        metafunc.parametrize("forced_profile", [pytest.param(None, id="own"), *others], indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        share, slow = (INTERPRETED and item.get_closest_marker(name) for name in ("sampled", "slow"))
        one_in = (share.args[0] if share else 1) * (ONE_IN if item.get_closest_marker("forced") else 1)
        return slow or zlib.crc32(item.name.encode()) % one_in

    if config.getoption("full"):
        return
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and INTERPRETED:
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    from harness import TALLY

    TALLY.clear()
    result = yield
    item.user_properties += TALLY.items()
    return result


def pytest_terminal_summary(terminalreporter):
    total = sum((Counter(dict(report.user_properties)) for report in terminalreporter.getreports("passed")), Counter())
    if total:
        terminalreporter.line(f"{total['drawn']:,} drawn cases passed, of which {total['served']:,} reached a kernel")


@pytest.fixture(autouse=True)
def forced_profile(request):
    """Under a profile without float64 arithmetic, a test that needs it is skipped as it gets there."""
    if (name := getattr(request, "param", None)) is None:
        yield
        return
    from restride import schedules
    from restride.backends import detect
    from restride.errors import Unsupported

    def within_limits(step, backend, original=schedules._within_limits):
        try:
            return original(step, backend)
        except Unsupported as refusal:
            if "no float64" in str(refusal):
                pytest.skip(str(refusal))
            raise

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RESTRIDE_BACKEND", name)
        patch.setattr(schedules, "_within_limits", within_limits)
        detect.forget()
        assert detect.for_device(detect.current_device()).name == name
        yield
    detect.forget()


@pytest.fixture(params=["default", "atomics", "no_atomics", "sorted", "tables"])
def route(request):
    """Sends small updates down each kind of schedule."""
    from catalogue import ROUTES
    from harness import profile

    with profile(**ROUTES[request.param]):
        yield


@pytest.fixture
def scalars_in_graphs():
    """Which `fullgraph` implies in later releases."""
    from torch._dynamo import config

    with config.patch(capture_scalar_outputs=torch.__version__ < "2.10"):
        yield


@pytest.fixture
def much_memory():
    """One worker at a time may take many gigabytes."""
    with open(os.path.join(os.environ["RESTRIDE_CACHE_DIR"], "memory.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def isolated(monkeypatch, request):
    """Seed each test, spoil every new buffer so that an unwritten element shows, and leave nothing switched on.

    The fast path forgets too, or it would replay these launches for a test with another profile or a planted fault.
    """
    import restride
    from restride.integrations import registration
    from restride.runtime import fast_path, launcher

    allocate = launcher.allocate

    def poisoned(*args):
        tensor = allocate(*args)
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0x7B)
        return tensor

    monkeypatch.setattr(launcher, "allocate", poisoned)
    if request.path.parent.name != "ops":  # most of whose tests take no longer than putting idle entries up again
        registration.withdraw()
    torch.manual_seed(0)
    yield
    restride.disable()
    fast_path.forget()
    torch.use_deterministic_algorithms(False)
