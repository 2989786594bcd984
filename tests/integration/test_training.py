"""`restride bench --training` and `--start-up`, at a small size."""

import json
from functools import partial

import pytest
import torch
from harness import needs_geometric

from restride.bench import report, start_up, steps, tables, trainer
from restride.bench.trainings import TRAININGS
from restride.cli import main
from restride.runtime.call import Call

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # the libraries' own

COMPILED = [name for name in TRAININGS if name.startswith(("compiled.", "by_hand."))]
EAGER = [name for name in TRAININGS if name not in COMPILED]
CHANGING = [name for name in TRAININGS if "batches" in name or name.startswith("bags.")]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("graph.")) for name in EAGER]
)
def test_gradients_match(name):
    needs_geometric()
    result = trainer.compare(name, TRAININGS[name], min_bytes=0, tiny=True)
    assert result.served >= 2 and result.problem is None, result


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_each_contender_has_a_graph_of_its_own(name):
    needs_geometric()
    with trainer.trainers(TRAININGS[name], min_bytes=0, tiny=True) as (stock, ours):
        batch, graphs = stock.training.batch(), torch._dynamo.utils.counters["stats"]
        counts = [graphs["unique_graphs"]]
        for contender in (stock, ours, stock, ours):
            contender.step(batch)
            counts.append(graphs["unique_graphs"])
    assert counts[0] < counts[1] < counts[2] == counts[4]


def test_a_wrong_gradient_is_reported(monkeypatch):
    run = Call.run
    monkeypatch.setattr(Call, "run", lambda call: run(call).mul_(1.1 if call.operator.name == "index_put" else 1))
    name = "batches.schnet_forces"
    assert "wrong" in trainer.compare(name, TRAININGS[name], min_bytes=0, tiny=True).problem


@pytest.mark.parametrize("name", CHANGING)
def test_no_batch_repeats_its_shapes(name):
    needs_geometric()
    training = TRAININGS[name](True)
    batches = [torch.utils._pytree.tree_leaves(training.batch()) for _ in range(4)]
    assert len({tuple(x.shape for x in batch if isinstance(x, torch.Tensor)) for batch in batches}) == 4


def test_a_step_trains_every_weight():
    with trainer.trainers(TRAININGS["bags.sparse_adagrad"], min_bytes=None, tiny=True) as (stock, _):
        before = [weight.clone() for weight in stock.training.model.parameters()]
        stock.step(stock.training.batch())
    assert not any(map(torch.equal, before, stock.training.model.parameters()))


def test_the_table_of_start_ups(capsys):
    start = report.StartUpResult("batches.lidar", 2.04, 30.0, 1.9, 3.0, 12.0)
    tables.show(report.Report("a GPU", {}, 3.0, None, start_ups=[start]))
    assert "batches.lidar 2.0 30.0 1.9 3.0 12.0" in " ".join(capsys.readouterr().out.split())


@pytest.mark.gpu
def test_both_commands_save_their_results(tmp_path, monkeypatch):
    name = "batches.schnet_forces"
    monkeypatch.setitem(TRAININGS, name, lambda tiny, build=TRAININGS[name]: build(True))
    monkeypatch.setattr(steps, "SECONDS", 0)
    monkeypatch.setattr(start_up, "compare", partial(start_up.compare, tiny=True))
    for kind in ("training", "start-up"):
        assert main(["bench", f"--{kind}", "--only", name, "--json", str(tmp_path / kind)]) == 0
    [trained], [started] = (
        json.loads((tmp_path / kind).read_text())[key]
        for kind, key in [("training", "models"), ("start-up", "start_ups")]
    )
    assert trained["rounds"] == 11 and trained["restride_peak_bytes"] > 0
    assert started["name"] == name and 0 < started["longest_stall_s"] <= started["restride_cold_s"]
