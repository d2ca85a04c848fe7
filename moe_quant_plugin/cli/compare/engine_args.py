"""vLLM's options as the user gave them, and each side's `EngineArgs`."""

import argparse
import copy
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from moe_quant_plugin.cli.compare.sides import PLUGIN, STOCK, BadOption
from moe_quant_plugin.settings import NAME, read_settings

# These choose among vLLM's kernels. Given to the plugin's side too, they would switch the plugin off.
_FOR_STOCK = ("quantization", "moe_backend", "linear_backend")
_FOR_LAYERS = (
    *_FOR_STOCK,
    *("tensor_parallel_size", "enable_expert_parallel", "dtype", "revision", "trust_remote_code", "additional_config"),
)
_REFUSED = {
    "model": "give the model as the first argument",
    "hf_token": "the report quotes the command, so set HF_TOKEN instead",
    "data_parallel_size": "one replica is timed, so leave it out",
}
_MIN_BATCHED_TOKENS = 8192  # vLLM sizes workspaces by it, and chooses among some kernels


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadOption(message)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class VllmOptions:
    """Raises BadOption.

    Attributes:
        values: Every option of vLLM's engine.
        given: The names of those that differ from their defaults.
    """

    def __init__(self, model: str, words: Sequence[str]) -> None:
        parser = EngineArgs.add_cli_args(_Parser(usage=argparse.SUPPRESS, add_help=False))
        self._defaults = parser.parse_args([])
        try:
            self.values = parser.parse_args(list(words))
            self.settings = read_settings(self.values.additional_config)
        except (ValueError, OSError) as error:
            raise BadOption(str(error)) from None
        except IndexError:  # vLLM reads past the end
            raise BadOption(f"argument {words[-1]}: expected a value") from None
        if self.values.quantization == NAME:
            self.values.quantization = None
        self.given = [name for name, value in vars(self.values).items() if value != getattr(self._defaults, name)]
        for name in _REFUSED.keys() & self.given:
            raise BadOption(f"argument {_flag(name)}: {_REFUSED[name]}")
        self.values.model = model

    @property
    def notes(self) -> list[str]:
        """Where the engines do not get what was asked for."""
        notes = [f"{_flag(name)} applies to stock vLLM only" for name in _FOR_STOCK if name in self.given]
        if self.values.enable_prefix_caching:
            notes.append("Prefix caching is off despite --enable-prefix-caching, since it would skip the prefill")
        if self.values.disable_log_stats:
            notes.append("Statistics are on despite --disable-log-stats, since the latencies come from them")
        return notes

    def check_for_layers(self) -> None:
        if others := [_flag(name) for name in self.given if name not in _FOR_LAYERS]:
            raise BadOption(f"--layers takes only {', '.join(map(_flag, _FOR_LAYERS))}; leave out {', '.join(others)}")
        if self.values.tensor_parallel_size < 1:
            raise BadOption("argument --tensor-parallel-size: give 1 or more")
        if self.values.enable_expert_parallel and self.values.tensor_parallel_size == 1:
            raise BadOption("argument --enable-expert-parallel: it needs --tensor-parallel-size 2 or more")

    def _engine_args(self, side: str, **changes: Any) -> EngineArgs:
        values = copy.deepcopy(self.values)  # vLLM fills in the nested configs
        if side == PLUGIN:
            changes |= {name: getattr(self._defaults, name) for name in _FOR_STOCK} | {"quantization": NAME}
        vars(values).update(changes)
        return EngineArgs.from_cli_args(values)

    def for_engine(self, side: str) -> EngineArgs:
        # The CPU engine would trace the model, and then compile nothing.
        is_eager = self.values.enforce_eager or current_platform.is_cpu()
        changes: dict[str, Any] = {"enable_prefix_caching": False, "disable_log_stats": False}
        if side != PLUGIN and self._stock_would_not_quantize():
            changes["quantization"] = "online"
        return self._engine_args(side, enforce_eager=is_eager, **changes)

    def _stock_would_not_quantize(self) -> bool:
        """On a plain checkpoint, vLLM ignores --quantization-config unless --quantization is given too."""
        if self.values.quantization_config is None:
            return False
        return self._engine_args(STOCK).create_model_config().quantization is None

    def for_layers(self, side: str, max_tokens: int) -> EngineArgs:
        """One process stands for the first rank, so the engine has only one."""
        return self._engine_args(
            side,
            tensor_parallel_size=1,
            load_format="dummy",
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_num_batched_tokens=max(max_tokens, _MIN_BATCHED_TOKENS),
        )
