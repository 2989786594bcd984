"""`restride run` under torchrun, on loopback."""

import json
import socket

import pytest
from harness import ROOT, needs_geometric, python


def torchrun(ranks, folder, *arguments, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = (
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        f"--nproc-per-node={ranks}",
    )
    ours = ("-m", "restride", "run", "--min-bytes=0", "--verify", "--json", folder / "calls.json")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    done = python(*launcher, *ours, ROOT / "tests/support/ranks.py", *arguments, **loopback, **environment)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("No difference in") == ranks, done.stderr
    reports = {path.name: json.loads(path.read_text())["operators"] for path in folder.iterdir()}
    return done.stderr, {name: {one for one in table if table[one]["served"]} for name, table in reports.items()}


def test_ddp_on_two_ranks_each_with_its_table(tmp_path):
    output, served = torchrun(2, tmp_path, "gloo", "ddp")
    assert "restride on rank 0" in output and "restride on rank 1" in output
    assert served.keys() == {"calls.rank0.json", "calls.rank1.json"}
    assert all(
        names >= {"index_select", "index_add", "index_put", "embedding_dense_backward"} for names in served.values()
    )


def test_dtensor_on_two_ranks(tmp_path):
    """Gloo has few collectives for tensors on a GPU, so this is interpreted anywhere."""
    _, served = torchrun(2, tmp_path, "gloo", "dtensor", TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="")
    assert len(served) == 2 and all(names >= {"index_select", "gather", "cat", "repeat"} for names in served.values())


@pytest.mark.gpu
def test_fsdp_on_one_gpu(tmp_path):
    _, served = torchrun(1, tmp_path, "nccl", "fsdp")
    assert served["calls.json"] >= {"index_select", "cat", "embedding_dense_backward"}


@pytest.mark.slow
def test_compiled_ddp_is_fused(tmp_path):
    _, served = torchrun(2, tmp_path, "gloo", "compiled_ddp")
    assert len(served) == 2 and all("gather_reduce_fused" in names for names in served.values())


@pytest.mark.slow
def test_a_layer_of_pytorch_geometric_is_fused_under_ddp(tmp_path):
    needs_geometric()
    assert torchrun(2, tmp_path, "gloo", "geometric_ddp")[0].count(" 3 fused") == 4


@pytest.mark.gpu
def test_compiled_fsdp_is_fused(tmp_path):
    assert "gather_reduce_fused" in torchrun(1, tmp_path, "nccl", "compiled_fsdp")[1]["calls.json"]
