"""The `moe-quant` command."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from moe_quant_plugin.plain_text import plain
from moe_quant_plugin.settings import CHOICES, Settings

if TYPE_CHECKING:
    from moe_quant_plugin.layers.policy import Policy
    from moe_quant_plugin.loading.checkpoint import Checkpoint

_ARCH_WITHOUT_GPU = 90
_MAX_RANKS = 1024
_DTYPES = {"auto": None, "float16": "float16", "half": "float16", "bfloat16": "bfloat16"}


def _arch(text: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is no compute capability; write it as sm75 or 7.5")
    return int(match[1] + match[2])


def _ranks(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of ranks; give one from 1 to {_MAX_RANKS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-quant", description="Tools for vLLM's --quantization moe_quant.")
    commands = parser.add_subparsers(required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], purpose: str) -> Callable[..., object]:
        found = commands.add_parser(name, help=purpose, description=purpose)
        found.set_defaults(run=run)
        return found.add_argument

    def add_model(add: Callable[..., object], *settings: str) -> None:
        add("model", metavar="MODEL", help="a folder or a hub name")
        add("--dtype", choices=_DTYPES, default="auto", help="as in vLLM (default: auto)")
        for setting in settings:
            flag = "--" + setting.replace("_", "-")
            add(flag, choices=CHOICES[setting], default="auto", help="the plugin's setting (default: auto)")

    add = command("inspect", _inspect, "say whether and how a checkpoint runs on a card, from its config and headers")
    add("--arch", type=_arch, help=f"such as sm75 (default: this machine's GPU, or sm{_ARCH_WITHOUT_GPU} without one)")
    add("--tp", type=_ranks, default=1, metavar="N", help="the tensor-parallel size (default: 1)")
    add_model(add, "activations", "fallback")
    add("--json", action="store_true", help="print one JSON object")

    add = command("build", _build, "compile a checkpoint's kernels into the cache, with no GPU and no weights")
    several = {"nargs": "+", "action": "extend"}
    add("--arch", type=_arch, **several, help="one or more, such as sm80 sm90 (default: this machine's GPUs)")
    add("--tp", type=_ranks, **several, metavar="N", help="one or more tensor-parallel sizes (default: 1)")
    add_model(add, *CHOICES)

    command("doctor", _doctor, "check the versions, the cards, the cache and each kind of kernel")
    return parser


# The commands import torch themselves, so that --help answers at once.


def _policy(checkpoint: "Checkpoint", arch: int, dtype: str, settings: Settings) -> "Policy":
    import torch

    from moe_quant_plugin.cli.inspect.forecast import default_dtype
    from moe_quant_plugin.kernels import cards
    from moe_quant_plugin.layers.policy import Policy

    supported, named = cards.architecture(arch).dtypes, _DTYPES[dtype]
    return Policy(arch, getattr(torch, named) if named else default_dtype(checkpoint, supported), settings)


def _inspect(arguments: argparse.Namespace) -> int:
    import torch

    from moe_quant_plugin.cli.inspect import report
    from moe_quant_plugin.cli.inspect.forecast import Forecast
    from moe_quant_plugin.cli.inspect.source import open_checkpoint
    from moe_quant_plugin.layers.policy import current_arch
    from moe_quant_plugin.loading.files import weight_files

    arch = arguments.arch
    if arch is None:
        arch = current_arch("cuda" if torch.cuda.is_available() else "cpu") or _ARCH_WITHOUT_GPU
    checkpoint = open_checkpoint(arguments.model)
    policy = _policy(checkpoint, arch, arguments.dtype, Settings(arguments.activations, fallback=arguments.fallback))
    forecast = Forecast(checkpoint, policy, arguments.tp, weight_files(Path(arguments.model)).paths)
    if arguments.json:
        print(json.dumps(report.as_object(forecast), indent=2))
    else:
        _print_plain(report.as_lines(forecast), sys.stdout)
    return 0


def _build(arguments: argparse.Namespace) -> int:
    from moe_quant_plugin.cli.build import model
    from moe_quant_plugin.cli.inspect.source import open_checkpoint

    cards, checkpoint = model.cards(arguments.arch), open_checkpoint(arguments.model)
    settings = Settings(**{setting: getattr(arguments, setting) for setting in CHOICES})
    policies = {card: _policy(checkpoint, card.arch, arguments.dtype, settings) for card in cards}
    _print_plain(model.fill_cache(checkpoint, policies, arguments.tp or [1]), sys.stdout)
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from moe_quant_plugin.cli.doctor.findings import examine

    problems = 0
    for topic, text, is_problem in examine():
        first, *rest = f"{'PROBLEM: ' * is_problem}{text}".splitlines()
        _print_plain([f"{topic:<9}{first}", *(" " * 9 + line for line in rest)], sys.stdout)
        problems += is_problem
    print(f"Found {problems} problem{'s' * (problems > 1)}." if problems else "Found no problem.")
    return int(problems > 0)


def _print_plain(lines: Iterable[str], stream: TextIO) -> None:
    """Names come from the checkpoint, so characters that a terminal would act on are shown as escapes."""
    encoding = stream.encoding or "ascii"
    for line in lines:
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        if getattr(arguments, "json", False):
            print(json.dumps({"error": str(error)}))
        _print_plain([f"moe-quant: {error}"], sys.stderr)
        return 1
