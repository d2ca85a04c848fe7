"""The job that measures a whole vLLM engine, with or without the plugin."""

import collections
import os
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from moe_quant_plugin.cli.compare import compat
from moe_quant_plugin.cli.compare.engine_args import VllmOptions
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.cli.compare.workload import Load, Workload

_WARM_UP_TOKENS = 8
_GREEDY_TOKENS = 32  # of a passage that are given, and that are made after them


class RandomCodesLoader(DummyModelLoader):
    """vLLM's dummy loader, with random codes in the int32 tensors that it leaves unset.

    With unset codes, the tokens grow alike from layer to layer and reach only a third as many experts.
    """

    def load_weights(self, model: Module, model_config: Any) -> None:
        super().load_weights(model, model_config)
        for name, parameter in model.named_parameters():
            if name.endswith(("qweight", "weight_packed")):
                parameter.data.view(torch.uint8).random_(0, 256)


def start(arguments: EngineArgs) -> tuple[LLM, Results]:
    """An engine whose core is in this process, with its start-up time, its kernels and its fullest rank's memory."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    register_model_loader("dummy")(RandomCodesLoader)
    began = time.perf_counter()
    engine = LLM.from_engine_args(arguments)
    seconds = time.perf_counter() - began
    ranks = engine.collective_rpc(compat.describe_rank)
    kernels = {name: kernel for rank in ranks for name, kernel in rank.pop("kernels").items()}
    return engine, {
        "start_seconds": round(seconds, 1),
        "kernels": dict(collections.Counter(kernels.values())),
        "kv_cache_tokens": compat.kv_cache_tokens(engine),
        **{key: max(rank[key] for rank in ranks) for key in ranks[0]},
    }


def _generate(engine: LLM, prompts: Sequence[list[int]], **sampling: Any) -> list[Any]:
    parameters = SamplingParams(ignore_eos=True, detokenize=False, **sampling)
    return engine.generate([{"prompt_token_ids": ids} for ids in prompts], parameters, use_tqdm=False)


def serve(engine: LLM, load: Load, prompts: Sequence[list[int]]) -> tuple[float, list[Any]]:
    """The seconds until all of a load's answers are in, and those answers."""
    began = time.perf_counter()
    # Sampled, so that the sequences differ and reach different experts.
    answers = _generate(engine, prompts, temperature=1, max_tokens=load.new_tokens)
    seconds = time.perf_counter() - began
    if (made := sum(len(answer.outputs[0].token_ids) for answer in answers)) != load.batch * load.new_tokens:
        raise RuntimeError(f"{load.name} made {made} tokens, not {load.batch * load.new_tokens}")
    if cached := sum(answer.num_cached_tokens or 0 for answer in answers):
        raise RuntimeError(f"{load.name} found {cached} of its tokens in a cache; leave out the KV cache's connector")
    return seconds, answers


def warm_up(engine: LLM, load: Load, prompts: Sequence[list[int]]) -> None:
    """Compiles what the engine's start has left."""
    serve(engine, load._replace(new_tokens=min(load.new_tokens, _WARM_UP_TOKENS)), prompts)


def _time_load(engine: LLM, load: Load, prompts: Sequence[list[int]], repeats: int) -> Results:
    warm_up(engine, load, prompts)
    rates, latencies = [], []
    for _ in range(repeats):
        seconds, answers = serve(engine, load, prompts)
        latency = seconds if load.is_prefill else statistics.median(map(compat.seconds_per_token, answers))
        rates.append(round(load.counted_tokens / seconds, 2))
        latencies.append(round(1e3 * latency, 3))
    return {"tokens_per_s": rates, "latency_ms": latencies}


def _score(engine: LLM, passage: list[int]) -> Results:
    """For each token but the first: its log-probability, and the token that the model ranks first in its place."""
    (answer,) = _generate(engine, [passage], temperature=0, max_tokens=1, prompt_logprobs=1)
    positions = answer.prompt_logprobs[1:]
    return {
        "logprobs": [found[token].logprob for token, found in zip(passage[1:], positions, strict=True)],
        # The lowest id wins a tie, which 16-bit logits often have.
        "top_tokens": [min(found, key=lambda token: (-found[token].logprob, token)) for found in positions],
    }


def _answer(engine: LLM, passages: Sequence[list[int]]) -> list[Results]:
    """Scoring runs the kernels of a prefill, and the greedy continuations those of decode."""
    # One at a time, since a passage's logits take memory that vLLM has not set aside.
    scores = [_score(engine, passage) for passage in passages]
    length = min(_GREEDY_TOKENS, len(passages[0]) // 2)
    starts = [passage[:length] for passage in passages]
    answers = _generate(engine, starts, temperature=0, max_tokens=length, logprobs=0)
    for score, answer in zip(scores, answers, strict=True):
        tokens, positions = list(answer.outputs[0].token_ids), answer.outputs[0].logprobs
        score["greedy_tokens"] = tokens
        score["greedy_logprobs"] = [found[token].logprob for token, found in zip(tokens, positions, strict=True)]
    return scores


def measure_engine(model: str, words: tuple[str, ...], side: str, workload: Workload) -> Iterator[Results]:
    """A step for the start, one for each load, and one for the answers if there are passages."""
    engine, facts = start(VllmOptions(model, words).for_engine(side))
    yield facts
    for load, prompts in workload.prompts.items():
        yield {"loads": {load.name: _time_load(engine, load, prompts, workload.repeats)}}
    yield {"answers": _answer(engine, workload.passages)}
