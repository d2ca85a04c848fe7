"""The model runner's bookkeeping, under the names and signatures of vLLM's compiled CPU ops.

A batch is a run of requests, whose tokens lie back to back from the offsets in `starts`. Each request also has a
lasting slot, `slots[row]`, which indexes the state that outlives the batch. There are no draft tokens.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "gather_block_table_cpu",
    "get_prompt_logprobs_token_ids_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def _requests(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, slice, int]]:
    """Each request's row, slot, place among the batch's tokens, and number of tokens."""
    offsets = starts.tolist()
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0:
            yield row, slot, slice(offsets[row], offsets[row + 1]), offsets[row + 1] - offsets[row]


def prepare_prefill_inputs_cpu(
    inputs: Tensor, following: Tensor, slots: Tensor, starts: Tensor, history: Tensor, prompts: Tensor, done: Tensor
) -> None:
    for _, slot, place, count in _requests(slots, starts):
        first = int(done[slot])
        if first < prompts[slot]:
            inputs[place] = history[slot, first : first + count]
            following[..., slot] = history[slot, first + count] if first + count < prompts[slot] else 0


def prepare_pos_seq_lens_cpu(slots: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor) -> None:
    lengths.zero_()
    for row, slot, place, count in _requests(slots, starts):
        positions[place] = done[slot] + torch.arange(count)
        lengths[row] = done[slot] + count


def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor, slots: Tensor, latest: Tensor, starts: Tensor, lengths: Tensor, prompts: Tensor, *drafts: object
) -> Tensor:
    """Feed each decoding request its latest token. Returns the tokens whose logits are wanted."""
    for row, slot, place, _ in _requests(slots, starts):
        if lengths[row] > prompts[slot]:
            inputs[place.stop - 1] = int(latest[slot])
    return starts[1 : len(slots) + 1].long() - 1


def post_update_cpu(
    slots: Tensor,
    done: Tensor,
    latest: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    starts: Tensor | None,
    history: Tensor,
    totals: Tensor,
) -> None:
    """An early pipeline stage learns the sampled tokens some steps later. It has counted the batch's tokens by then,
    and gives no `starts`."""
    if starts is None:
        starts = torch.zeros(len(slots) + 1, dtype=torch.long)
    for row, slot, _, count in _requests(slots, starts):
        done[slot] += count
        if sampled_counts[row]:
            token = int(sampled[row, 0])
            latest[slot] = history[slot, totals[slot]] = token
            totals[slot] += 1
            if token_counts is not None:
                token_counts[slot, token] += 1


def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, block_counts: Tensor, rows: int) -> None:
    for row, slot in enumerate(slots.tolist()):
        out[row, : block_counts[slot]] = table[slot, : block_counts[slot]]


def compute_slot_mapping_cpu(
    table: Tensor, out: Tensor, slots: Tensor, starts: Tensor, positions: Tensor, block: int, enabled: bool, pad: int
) -> None:
    """Where in the KV cache each token goes."""
    out.fill_(pad)
    for _, slot, place, _ in _requests(slots, starts) if enabled else ():
        out[place] = table[slot, positions[place] // block] * block + positions[place] % block


def get_prompt_logprobs_token_ids_cpu(
    tokens: int, starts: Tensor, slots: Tensor, done: Tensor, history: Tensor
) -> Tensor:
    """The token that follows each of the batch's tokens."""
    out = torch.zeros(tokens, dtype=torch.long)
    for _, slot, place, count in _requests(slots, starts):
        following = history[slot, int(done[slot]) + 1 :][:count]
        out[place][: len(following)] = following
    return out
