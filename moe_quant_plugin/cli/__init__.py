"""The `moe-quant` command."""

import argparse
import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from moe_quant_plugin import __version__
from moe_quant_plugin.cli.compare import options as compare_options
from moe_quant_plugin.cli.compare.sides import BadOption
from moe_quant_plugin.cli.inspect.products import Product, find_product
from moe_quant_plugin.plain_text import plain
from moe_quant_plugin.settings import CHOICES, Settings

if TYPE_CHECKING:
    from moe_quant_plugin.layers.policy import Policy
    from moe_quant_plugin.loading.checkpoint import Checkpoint

_ARCH_WITHOUT_GPU = 90
_MAX_RANKS = 1024
_MAX_MEMORY = 2**40
_DOES_NOT_FIT = 3  # the exit status; 1 is a refusal and 2 a bad option
_DTYPES = {"auto": None, "float16": "float16", "half": "float16", "bfloat16": "bfloat16"}


def _arch(text: str) -> int:
    if not (match := re.fullmatch(r"(?:sm_?)?([0-9]{1,2})\.?([0-9])a?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is no compute capability; write it as sm75 or 7.5")
    return int(match[1] + match[2])


def _ranks(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r} is no number of ranks; give one from 1 to {_MAX_RANKS}")
    return int(text)


def _card(text: str) -> Product:
    try:
        return find_product(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _memory(text: str) -> int:
    """In bytes. GB stands for GiB, as it does on a card's box."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(?:([gm])(?:i?b)?)?", text.lower())
    size = int(float(match[1]) * (2**20 if match[2] == "m" else 2**30)) if match else 0
    if not 0 < size <= _MAX_MEMORY:
        raise argparse.ArgumentTypeError(f"{text!r} is not one card's memory; write it as 24GiB or 23028MiB")
    return size


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-quant", description="Tools for vLLM's --quantization moe_quant.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int], purpose: str, **more: Any
    ) -> Callable[..., object]:
        found = commands.add_parser(name, help=purpose, description=purpose, **more)
        found.set_defaults(run=run, refuse_option=found.error)
        return found.add_argument

    def add_model(add: Callable[..., object], *settings: str) -> None:
        add("model", metavar="MODEL", help="a folder or a hub name")
        add("--dtype", choices=_DTYPES, default="auto", help="as in vLLM (default: auto)")
        add("--quantization-config", metavar="JSON", help="as in vLLM: the formats to quantize plain layers to on load")
        for setting in settings:
            flag = "--" + setting.replace("_", "-")
            add(flag, choices=CHOICES[setting], default="auto", help="the plugin's setting (default: auto)")

    add = command("inspect", _inspect, "say whether a model fits a card and how it runs, from its config and headers")
    add("--card", type=_card, metavar="NAME", help="such as T4, A100-80G, L40S, H100 or RTX-4090")
    add("--arch", type=_arch, help=f"such as sm75 (default: this machine's GPU, or sm{_ARCH_WITHOUT_GPU} without one)")
    add("--memory", type=_memory, metavar="SIZE", help="of each card, such as 24GiB (default: that of --card)")
    add("--tp", type=_ranks, default=1, metavar="N", help="the tensor-parallel size (default: 1)")
    add("--pp", type=_ranks, default=1, metavar="N", help="the pipeline-parallel size (default: 1)")
    add("--enable-expert-parallel", action="store_true", help="as in vLLM: each rank has whole experts")
    add("--revision", help="a branch, tag or commit of a hub name (default: main)")
    add_model(add, "activations", "fallback")
    add("--json", action="store_true", help="print one JSON object")

    purpose = "measure a model with and without the plugin, on this machine's GPU"
    # An abbreviation of one of our options could be one of vLLM's.
    more = {"usage": compare_options.USAGE, "epilog": compare_options.EPILOG, "allow_abbrev": False}
    compare_options.add_options(command("compare", _compare, purpose, **more))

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
    card = arguments.card
    if card and arguments.arch not in (None, card.arch):
        arguments.refuse_option(f"argument --arch: the {card.name} is sm{card.arch}; give only --card or --arch")
    if arguments.revision is not None and Path(arguments.model).exists():
        arguments.refuse_option(f"argument --revision: {arguments.model} is a folder; leave it out, or give a hub name")

    import torch

    from moe_quant_plugin.cli.inspect import report
    from moe_quant_plugin.cli.inspect.answer import Deployment, examine
    from moe_quant_plugin.cli.inspect.source import open_checkpoint, read_request
    from moe_quant_plugin.layers.policy import current_arch
    from moe_quant_plugin.loading.files import weight_files

    arch = card.arch if card else arguments.arch
    if arch is None:
        arch = current_arch("cuda" if torch.cuda.is_available() else "cpu") or _ARCH_WITHOUT_GPU
    checkpoint = open_checkpoint(arguments.model, arguments.revision, needs_headers=False)
    policy = _policy(checkpoint, arch, arguments.dtype, Settings(arguments.activations, fallback=arguments.fallback))
    deployment = Deployment(
        tp=arguments.tp,
        pp=arguments.pp,
        expert_parallel=arguments.enable_expert_parallel,
        product=card,
        memory=arguments.memory or (card.mib * 2**20 if card else None),
    )
    request = read_request(arguments.quantization_config, checkpoint)
    answer = examine(checkpoint, policy, deployment, weight_files(Path(arguments.model)).paths, request)
    if arguments.json:
        print(json.dumps(report.as_object(answer), indent=2))
    else:
        _print_plain(report.as_lines(answer), sys.stdout)
    return _DOES_NOT_FIT if answer.fit and not answer.fit.fits else 0


def _compare(arguments: argparse.Namespace) -> int:
    from moe_quant_plugin.cli.compare.command import compare

    try:
        return compare(arguments, print_lines=lambda lines: _print_plain(lines, sys.stdout))
    except BadOption as error:
        return arguments.refuse_option(plain(str(error)))


def _build(arguments: argparse.Namespace) -> int:
    from moe_quant_plugin.cli.build import model
    from moe_quant_plugin.cli.inspect.source import open_checkpoint, read_request

    cards, checkpoint = model.cards(arguments.arch), open_checkpoint(arguments.model)
    settings = Settings(**{setting: getattr(arguments, setting) for setting in CHOICES})
    policies = {card: _policy(checkpoint, card.arch, arguments.dtype, settings) for card in cards}
    request = read_request(arguments.quantization_config, checkpoint)
    _print_plain(model.fill_cache(checkpoint, policies, arguments.tp or [1], request), sys.stdout)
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


def _parse(words: list[str]) -> argparse.Namespace:
    """Only `compare` takes options that it does not know. They are vLLM's."""
    parser = _parser()
    arguments, unknown = parser.parse_known_args(words)
    if arguments.run is not _compare:
        return parser.parse_args(words)
    if unknown and arguments.model in words[words.index(unknown[0]) :] and words.count(arguments.model) == 1:
        arguments.refuse_option(f"give the model before {unknown[0]}, or that option's value could pass for it")
    arguments.vllm_words, arguments.command = unknown, shlex.join([parser.prog, *words])
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        if getattr(arguments, "json", False):
            print(json.dumps({"error": str(error)}))
        _print_plain([f"moe-quant: {error}"], sys.stderr)
        return 1
