"""The experts' GEMMs overlap only when they take several waves of a real card, which the small cases never do."""

import pytest
import torch

from kernel_runs import Layer, randn
from matrices import BF16, Scheme
from moe_quant_plugin import ops
from moe_quant_plugin.kernels.routers import RoutingRule
from moe_quant_plugin.ops import launches
from moe_quant_plugin.ops.operands import Experts, Routing
from moe_quant_plugin.ops.routing import top_k
from moe_quant_plugin.runtime.gpu import gpu

pytestmark = pytest.mark.gpu
RULE, HIDDEN, WIDTH, DISTINCT = RoutingRule(experts=128, top_k=8, renormalizes=True), 2048, 768, 2
CALLS, REPLAYS = 4, 50


@pytest.fixture(scope="module")
def experts():
    """Of Qwen3-30B-A3B's size. A few random ones are repeated, since packing them all would take minutes."""
    if BF16 not in gpu(0).card.architecture.dtypes:
        pytest.skip("needs BF16")
    copies = RULE.experts // DISTINCT
    w13, w2 = (
        ops.PackedMatrix(packed.layout, **{name: t.cuda().repeat(copies, 1) for name, t in packed.tensors().items()})
        for packed in Layer.random(Scheme("int4", BF16, 128), DISTINCT, HIDDEN, WIDTH).pack()
    )
    ops.prepare_moe(w13, w2)
    gpu(0).load([RULE.kernel])
    return Experts(w13, w2, None, None, ops.Activation())


def run_calls(device, experts, inputs):
    """Successive calls get the same work memory, so a load that comes too early finds another call's values."""
    return [
        launches.moe(device, x, experts, Routing(*top_k(device, logits, RULE), None, False)) for x, logits in inputs
    ]


@pytest.mark.parametrize("tokens", [1, 3, 7, 16, 64, 256, 1024])
def test_two_streams_of_overlapping_calls_give_the_bits_of_calls_without_pdl(experts, tokens):
    streams = []
    for first in (0, CALLS):
        inputs = [
            tuple(randn(tokens, columns, dtype=BF16, seed=seed).cuda() for columns in (HIDDEN, RULE.experts))
            for seed in range(first, first + CALLS)
        ]
        expected = torch.stack(run_calls(gpu(0).without_pdl(), experts, inputs))
        assert expected.isfinite().all()
        graph, wrong = torch.cuda.CUDAGraph(), torch.zeros((), dtype=torch.int64, device="cuda")
        with torch.cuda.graph(graph):
            wrong += (torch.stack(run_calls(gpu(0), experts, inputs)) != expected).sum()
        streams.append((torch.cuda.Stream(), graph, wrong, (inputs, expected)))  # the graph reads the last two

    for together in (streams[:1], streams):
        torch.cuda.synchronize()
        for stream, graph, *_ in REPLAYS * together:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert [int(wrong) for _, _, wrong, _ in streams] == [0, 0]
