"""What both engines are asked: the timed loads, their prompts, and the passages on which their answers are compared."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moe_quant_plugin.cli.compare.sides import BadOption

PASSAGE_TOKENS, MAX_PASSAGES = 256, 16
MIN_TEXT_TOKENS = 64


class Load(NamedTuple):
    """Requests that arrive together. With one new token each, they are a prefill."""

    batch: int
    prompt_tokens: int
    new_tokens: int

    @property
    def is_prefill(self) -> bool:
        return self.new_tokens == 1

    @property
    def counted_tokens(self) -> int:
        return self.batch * (self.prompt_tokens if self.is_prefill else self.new_tokens)

    @property
    def name(self) -> str:
        if self.is_prefill:
            return f"prefill, {self.batch} x {self.prompt_tokens} tokens"
        return f"decode, batch {self.batch}"


@dataclass(frozen=True)
class Sizes:
    """The options that size the loads, with their defaults on a GPU."""

    batch_sizes: Sequence[int] = (1, 8, 32, 128)
    input_len: int = 32
    output_len: int = 128
    prefill_batch_sizes: Sequence[int] = (1, 16)
    prefill_len: int = 1024
    repeats: int = 5


CPU_SIZES = Sizes(batch_sizes=(1, 4), input_len=8, output_len=8, prefill_batch_sizes=(1,), prefill_len=64, repeats=3)


class Workload(NamedTuple):
    """`prompts` has each load's token ids."""

    prompts: dict[Load, list[list[int]]]
    repeats: int
    passages: list[list[int]]


def fit_loads(sizes: Sizes, given: set[str], *, max_model_len: int, max_num_seqs: int) -> tuple[list[Load], list[str]]:
    """The loads, and notes on them. Defaults give way to the engine's limits, and the sizes in `given` do not."""
    notes, batches, prefill_len = [], sorted(set(sizes.batch_sizes)), sizes.prefill_len
    if batches[-1] > max_num_seqs:  # The engine would serve it as several smaller batches.
        if "batch_sizes" in given:
            raise BadOption(f"argument --batch-sizes: {batches[-1]} is over --max-num-seqs, which is {max_num_seqs}")
        batches = sorted({min(batch, max_num_seqs) for batch in batches})
        notes.append(f"Batches end at {max_num_seqs}, which is --max-num-seqs")
    if sizes.input_len + sizes.output_len > max_model_len:
        raise BadOption(
            f"--input-len {sizes.input_len} and --output-len {sizes.output_len} together are over --max-model-len, "
            f"which is {max_model_len}; lower them"
        )
    if prefill_len >= max_model_len:
        if "prefill_len" in given:
            raise BadOption(f"argument --prefill-len: it must be below --max-model-len, which is {max_model_len}")
        prefill_len = max_model_len - 1
    decodes = [Load(batch, sizes.input_len, sizes.output_len) for batch in batches]
    return decodes + [Load(batch, prefill_len, 1) for batch in sorted(set(sizes.prefill_batch_sizes))], notes


def random_prompts(load: Load, vocabulary: int) -> list[list[int]]:
    generator = random.Random(0)
    return [generator.choices(range(vocabulary), k=load.prompt_tokens) for _ in range(load.batch)]


def text_prompts(load: Load, text: Sequence[int]) -> list[list[int]]:
    """Stretches that start at even distances through the text, and go round its end."""
    starts = (request * len(text) // load.batch for request in range(load.batch))
    return [[text[(start + at) % len(text)] for at in range(load.prompt_tokens)] for start in starts]


def cut_passages(text: Sequence[int], start_tokens: Sequence[int], max_model_len: int) -> list[list[int]]:
    """Equal stretches from all over the text, which do not overlap. Each starts as the tokenizer starts a prompt."""
    length = min(len(text), min(PASSAGE_TOKENS, max_model_len - 1) - len(start_tokens))
    count = min(MAX_PASSAGES, len(text) // length)
    starts = (passage * len(text) // count for passage in range(count))
    return [[*start_tokens, *text[start : start + length]] for start in starts]
