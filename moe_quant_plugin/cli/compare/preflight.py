"""The jobs that check the options and the model before any engine starts. Their process may touch the GPU."""

from collections.abc import Callable, Iterator
from typing import cast

import torch
from pydantic import ValidationError
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.usage.usage_lib import UsageContext

from moe_quant_plugin.cli.compare.engine_args import VllmOptions
from moe_quant_plugin.cli.compare.meter import Meter
from moe_quant_plugin.cli.compare.model_layers import find_layers
from moe_quant_plugin.cli.compare.sides import SIDES, TITLES, BadOption
from moe_quant_plugin.cli.compare.workers import Results
from moe_quant_plugin.layers.policy import Policy, current_arch


def _any_config(arguments: Callable[[str], EngineArgs]) -> VllmConfig:
    """Either side's. That one side refuses a model is a result, but if both do, there is nothing to compare."""
    causes: dict[str, str] = {}
    for side in SIDES:
        try:
            return arguments(side).create_engine_config(UsageContext.LLM_CLASS)
        except Exception as error:  # vLLM's configs raise errors of every kind
            causes[side] = _cause(error)
    if len(set(causes.values())) == 1:
        raise ValueError(causes[side])
    raise ValueError(" ".join(f"{TITLES[side]} refuses it: {cause.rstrip('.')}." for side, cause in causes.items()))


def _cause(error: Exception) -> str:
    """pydantic would bury it under a dump of the config and a link."""
    if isinstance(error, ValidationError):
        return "; ".join(": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
    return str(error)


def _card() -> str | None:
    return Meter().card() if torch.cuda.is_available() else None


def check_engines(model: str, words: tuple[str, ...], text: str) -> Iterator[Results]:
    """First the limits that the loads must keep and the text's tokens. The second step downloads a hub's weights."""
    try:
        options = VllmOptions(model, words)
    except BadOption as error:
        yield {"bad_option": str(error)}
        return
    config = _any_config(options.for_engine)
    if config.model_config.runner_type != "generate":
        raise ValueError(f"{model} runs as a {config.model_config.runner_type} model; compare needs one that generates")
    tokenizer = cached_tokenizer_from_config(config.model_config)
    yield {
        "card": _card(),
        "notes": options.notes,
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "vocabulary": config.model_config.get_vocab_size(),
        "is_dummy": config.load_config.load_format == "dummy",
        "text": tokenizer and tokenizer.encode(text, add_special_tokens=False),
        "start_tokens": tokenizer and tokenizer.encode(""),
    }

    from vllm.model_executor.model_loader import get_model_loader

    # Otherwise the download would count as the first engine's start-up.
    get_model_loader(config.load_config).download_model(config.model_config)
    yield {}


def check_layers(model: str, words: tuple[str, ...], max_tokens: int) -> Iterator[Results]:
    """The layers to time."""
    try:
        options = VllmOptions(model, words)
        options.check_for_layers()
    except BadOption as error:
        yield {"bad_option": str(error)}
        return
    config, values = _any_config(lambda side: options.for_layers(side, max_tokens)), options.values
    dtype = cast(torch.dtype, config.model_config.dtype)  # vLLM has resolved "auto"
    policy = Policy(current_arch(config.device_config.device_type), dtype, options.settings)
    ranks, is_expert_parallel = values.tensor_parallel_size, values.enable_expert_parallel
    found = find_layers(model, values.revision, policy, ranks=ranks, expert_parallel=is_expert_parallel)
    yield found._asdict() | {"card": _card(), "ranks": ranks, "notes": options.notes + found.notes}
