"""The fuser's seeded random programs, as the `propagate` of a layer. SEEDS=n runs n times as many."""

import pytest
from drawing import SEEDS
from fusing import check
from harness import TALLY, profile
from layered import G, outcomes
from test_drawn_programs import PROGRAMS, drawn

import restride


class Drawn(G.MessagePassing):
    def __init__(self, program):
        super().__init__(node_dim=0)
        self.program = program

    def propagate(self, edge_index, floats, kinds):
        return self.program(*floats, edge_index, kinds)


@pytest.mark.sampled(12)
@pytest.mark.parametrize("seed", range(PROGRAMS * len(SEEDS)))
def test_a_drawn_layer(seed):
    program, arguments, _, limits = drawn(seed)

    def fused(*given):
        with restride.use(min_bytes=0):
            return Drawn(program).propagate(given[4], given[:4], given[5])

    with profile(**limits):
        _, calls = check(program, *arguments, compiled=fused, roundings=512)
    assert outcomes(calls) == {"fused"} and calls["gather_reduce_fused"].served
    TALLY.update(drawn=1, served=1)
