"""PyTorch's own samples: a share of them under the interpreter, and all on a GPU or with `--full`."""

import json

import pytest
from harness import DEVICE, ROOT, python

PARTS = 1 if DEVICE == "cpu" else 16  # each takes seconds to import the samples


@pytest.mark.parametrize("part", range(PARTS))
def test_pytorchs_samples(part, request):
    dtypes = ["--main-dtypes", "--most", 6] * (DEVICE == "cpu" and not request.config.getoption("full"))
    done = python(ROOT / "tests/conformance.py", "--parts", PARTS, "--part", part, *dtypes)
    assert done.returncode == 0, done.stderr
    operators = json.loads(done.stdout)["operators"]
    unserved = {name for name, counts in operators.items() if "results: reached a kernel" not in counts}
    assert operators and unserved <= {"reshape", "select", "diagonal", "narrow", "unfold"}  # all views
