"""Sampling, under the names and signatures of vLLM's compiled CPU ops. Row i of the logits is request `slots[i]`'s."""

import torch
from torch import Tensor

__all__ = ["apply_logit_bias_cpu", "gumbel_sample_cpu"]


def gumbel_sample_cpu(
    logits: Tensor, slots: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, divide: bool, *_: object
) -> Tensor:
    tokens = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            chances = (logits[row].float() / (temperature if divide else 1)).softmax(-1)
            tokens[row] = torch.multinomial(chances, 1, generator=generator)
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_tokens: Tensor,
    biased_counts: Tensor,
    biased_tokens: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_tokens: Tensor,
    *_: object,
) -> None:
    """Apply `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        vocabulary = torch.arange(len(row))
        if allowed_counts[slot]:
            row[~torch.isin(vocabulary, allowed_tokens[slot, : allowed_counts[slot]])] = -torch.inf
        row[biased_tokens[slot, : biased_counts[slot]]] += biases[slot, : biased_counts[slot]]
        if position + 1 < min_lengths[slot]:
            stops = torch.isin(vocabulary, stop_tokens[slot, : stop_counts[slot]])
            if not may_stop_early[slot] or row[~stops].isfinite().any():
                row[stops] = -torch.inf
