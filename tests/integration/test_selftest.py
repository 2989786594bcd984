"""`restride selftest` passes what is right, and fails what is not."""

import os
import re
from functools import partial
from itertools import product

import pytest
import torch
from catalogue import CATALOGUE
from harness import python, steps_of

from restride.backends import detect, shipped
from restride.cli import main
from restride.integrations.twins import twin
from restride.ops import OPERATORS
from restride.runtime import loader
from restride.runtime.call import Call
from restride.selftest import trials
from restride.selftest.cases import AS_IF_LARGE, CASES, VARIANTS, Maker

NAMES = [*OPERATORS, "gather_reduce", "groups", "terms", "drop-in", "bad index"]


@pytest.fixture(autouse=True)
def unforced_afterwards():
    yield
    os.environ.pop("RESTRIDE_BACKEND", None)
    detect.forget()


def test_it_has_a_verdict_for_every_operator():
    assert sorted(trials.trials(detect.current(), detect.current_device())) == sorted(NAMES)


def test_on_a_device_its_cases_reach_every_schedule():
    """Planned on meta tensors, where `repeat_interleave` cannot count its runs."""
    cases = [case for case in CASES if not case.program and case.operator != "repeat_interleave"]
    unreached = {step for entry in CATALOGUE.values() for step in entry.schedule.split("+")}
    profiles = [*product(["nvidia"], VARIANTS), *product(["amd", "metax", "mthreads", "kunlunxin"], VARIANTS[-2:])]
    for (name, variant), case in product(profiles, cases):
        if variant.dtype.is_floating_point or not case.only_floats:
            backend = shipped(name).updated(**AS_IF_LARGE) if variant.as_if_large else shipped(name)
            function = partial(twin(case.function or case.operator), **case.keyword)
            arguments = case.build(Maker(variant, torch.device("meta"), trials.ROWS))
            unreached -= {step.name for step in steps_of(function, arguments, backend, variant.deterministic)}
    assert unreached == {"run_length_decode"}


@pytest.mark.profiles
@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", NAMES)
def test_it_passes(name, capsys, monkeypatch):
    monkeypatch.setattr(pytest, "skip", lambda reason: None)  # it reports missing float64 by itself
    assert main(["selftest", "--only", f"^{name}$"]) == 0
    assert re.search(rf"^{name} +pass +([1-9]\d*) of \1\b", capsys.readouterr().out, re.MULTILINE)


def test_one_wrong_element_fails_its_operator_alone(monkeypatch, capsys):
    def spoiled(call, run=Call.run):
        result = run(call)
        result[(0,) * result.dim()] += call.operator.name == "flip" and result.dtype == torch.int8
        return result

    monkeypatch.setattr(Call, "run", spoiled)
    assert main(["selftest", "--only", "flip|take"]) == 1
    output = capsys.readouterr().out
    assert re.search(r"flip +FAIL +5 of 6 .*\n +case 1, int8, odd: 1 of [\d,]+ elements are wrong", output)
    assert output.endswith("FAILED: flip\n")


def test_a_kernel_that_does_not_compile_fails_and_a_missing_ability_does_not(monkeypatch, capsys):
    assert main(["selftest", "--backend", "Kunlunxin", "--only", "pad_backward"]) == 0
    assert "1 left to PyTorch: the kunlunxin back end has no float64" in capsys.readouterr().out
    monkeypatch.setattr(loader, "LOADED", {})
    monkeypatch.setattr(loader, "_function", lambda bound: 1 / 0)
    assert main(["selftest", "--only", "take"]) == 1
    assert "failed to compile: division by zero" in capsys.readouterr().out


def test_asserts_that_do_nothing_are_found_out(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "from restride.runtime import private\n"
        "private.compile_options = lambda *_: {}\n"
        "private.interpreter = lambda _, original=private.interpreter: original(False)\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", "") + os.pathsep + str(tmp_path))
    assert main(["selftest", "--only", "bad index"]) == 1
    assert "it went unnoticed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--backend", "intel"], "there are: amd"), (["--only", "nothing"], "there are: gather")]
)
def test_it_refuses(arguments, message, capsys):
    assert main(["selftest", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_without_a_device_it_passes_nothing():
    done = python("-m", "restride", "selftest", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "") and "found no accelerator" in done.stderr
