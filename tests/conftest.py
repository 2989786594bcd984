"""The suite runs on a GPU if there is one, and otherwise on the same kernels under Triton's interpreter."""

import os
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" not in os.environ:  # the workers share it, and so build the gate once
    _cache = tempfile.TemporaryDirectory(prefix="restride-tests-")
    os.environ["RESTRIDE_CACHE_DIR"] = _cache.name
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for models in deterministic mode
torch.set_num_threads(1)
pytest.register_assert_rewrite("harness")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs a GPU")


@pytest.fixture(params=["default", "atomics", "no_atomics", "sorted"])
def route(request):
    """Sends small updates down each kind of schedule."""
    from catalogue import ROUTES
    from harness import profile

    with profile(**ROUTES[request.param]):
        yield


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """Seed each test, spoil every new buffer so that an unwritten element shows, and leave nothing switched on."""
    import restride
    from restride.dispatch import call
    from restride.runtime import launcher

    allocate = launcher.allocate

    def poisoned(*args):
        tensor = allocate(*args)
        torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage()).fill_(0x7B)
        return tensor

    monkeypatch.setattr(launcher, "allocate", poisoned)
    monkeypatch.setattr(call, "allocate", poisoned)
    torch.manual_seed(0)
    yield
    restride.disable()
    torch.use_deterministic_algorithms(False)
