"""`restride bench --models` and `--host`, at a small size."""

import json
from functools import partial

import pytest
from harness import needs_geometric

from restride.bench import host, models, pyg, report, steps, tables
from restride.cli import main
from restride.runtime.call import Call

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # the libraries' own


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", models.MODELS)
def test_outputs_and_gradients_match(name):
    needs_geometric() if name.startswith(("gcn", "sage", "gat")) else pytest.importorskip("transformers")
    result = steps.compare(name, models.MODELS[name], min_bytes=0, tiny=True)
    assert result.served >= 6 and result.problem is None, result


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("way", ["adj_t", "sorted", pytest.param("compiled", marks=pytest.mark.slow)])
def test_pytorch_geometrics_own_ways_train_the_same_model(way):
    needs_geometric()
    result = pyg.compare(f"pyg.graph.transformer.{way}", tiny=True)
    assert not result.served and 0 < result.error < 1e-2, result


def test_a_wrong_gradient_is_reported(monkeypatch):
    run = Call.run
    monkeypatch.setattr(Call, "run", lambda call: run(call).mul_(1.01 if "backward" in call.operator.name else 1))
    assert "wrong" in steps.compare("dlrm", models.dlrm, min_bytes=0, tiny=True).problem


def test_the_tables(capsys):
    model = report.ModelResult("gcn", 30, 2, 1e-7, 2e-7, None, "wrong: 1", 11, 41.0, 25.0, [1.6, 1.64, 1.7], 6e9, 2e9)
    shapes, firsts = (
        report.ShapesResult("kv.cat", 9, 1, 30.0, 35.0, 60.0, 8.0),
        {"cold": {"enable": 9}, "warm": {"enable": 0.1}},
    )
    tables.show(report.Report("a GPU", {}, 3.0, None, [], [model], [shapes], firsts))
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"gcn 41.0 25.0 1.64x 1.60 to 1.70 6.00 2.00 30 2 1.0e-07 2.0e-07", "kv.cat 9 1 30.0 35.0 60.0 8.0"} <= set(
        rows
    )
    assert {"enable 9.000 0.100", "gcn: restride wrong: 1"} <= set(rows)


def test_without_the_extra_it_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr(models, "PACKAGES", ("torch", "not_installed"))
    assert main(["bench", "--models"]) == 2
    assert "needs not_installed: in restride's folder, pip install '.[models]'" in capsys.readouterr().err


@pytest.mark.gpu
def test_both_commands_save_their_results(tmp_path, monkeypatch):
    monkeypatch.setitem(models.MODELS, "dlrm", lambda tiny: models.dlrm(True))
    monkeypatch.setattr(steps, "SECONDS", 0)
    monkeypatch.setattr(host, "new_shapes", partial(host.new_shapes, count=20))
    assert main(["bench", "--models", "--only", "dlrm", "--json", str(tmp_path / "models")]) == 0
    monkeypatch.setattr(host, "growth", partial(host.growth, 100))
    assert main(["bench", "--host", "--only", "kv.cat|growth", "--json", str(tmp_path / "host")]) == 0
    assert json.loads((tmp_path / "models").read_text())["models"][0]["rounds"] == 11
    assert json.loads((tmp_path / "host").read_text())["new_shapes"][0]["kernels"] == 1
    assert json.loads((tmp_path / "host").read_text())["growth"]["shapes"] == 100
