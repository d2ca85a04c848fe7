"""An estimate of the memory that `vllm serve`, with its default options, uses beside the weights and the KV cache.

vLLM measures what is free after warm-up, and gives the KV cache all of it but the peak of the activations and a margin.
Tests hold the batch sizes and the margin to vLLM's code. What it would measure is only allowed for here.
"""

from typing import NamedTuple

from moe_quant_plugin.cli.inspect.model import Model

GIB = 2**30
_RUNTIME = 2 * GIB  # the driver's share, the CUDA context, kernels and CUDA graphs
_COLLECTIVES = GIB  # NCCL's and vLLM's buffers, with more than one card
_LIVE_HIDDEN_STATES = 8  # a block's input, residual, q, k, v and results, in units of the hidden size
_LIVE_LOGITS = 4  # FP32 copies in the sampler
_MARGIN_FLOOR, _MARGIN_FRACTION = GIB, 0.75


class Batch(NamedTuple):
    """vLLM's max_num_batched_tokens and max_num_seqs."""

    tokens: int
    sequences: int


def default_batch(memory: int, arch: int) -> Batch:
    if memory >= 160 * GIB:
        return Batch(tokens=16384, sequences=1024)
    if memory >= 70 * GIB and arch not in (80, 121):  # vLLM excepts the A100 and the GB10
        return Batch(tokens=8192, sequences=1024)
    return Batch(tokens=2048, sequences=256)


def activation_peak(model: Model, batch: Batch) -> int:
    """The larger of a full batch in one block, and the sampler. The experts count with FP32 partials, their most."""
    hidden, top_k = model.hidden or 0, model.number("num_experts_per_tok") or 0
    dense_width = (model.number("intermediate_size") or 0) // model.ranks
    experts = top_k * (4 * hidden + 2 * (model.number("moe_intermediate_size", "intermediate_size") or 0))
    dense = 2 * 3 * dense_width  # gate, up and their product, in 16 bits
    block = batch.tokens * (2 * _LIVE_HIDDEN_STATES * hidden + max(experts, dense))
    return max(block, batch.sequences * (model.number("vocab_size") or 0) * 4 * _LIVE_LOGITS)


def kept_free(peak: int) -> int:
    """What vLLM leaves unallocated, given the peak of the activations."""
    return peak + max(_MARGIN_FLOOR, int(_MARGIN_FRACTION * peak))


def runtime(cards: int) -> int:
    return _RUNTIME + _COLLECTIVES * (cards > 1)


def reserve(model: Model, batch: Batch, cards: int) -> int:
    return runtime(cards) + kept_free(activation_peak(model, batch))
