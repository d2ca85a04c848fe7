"""The `moe-quant` command."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from moe_quant_plugin.settings import CHOICES, Settings

if TYPE_CHECKING:
    from moe_quant_plugin.inspection.forecast import Forecast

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
    purpose = "say whether and how a checkpoint runs on a card, from its config and safetensors headers"
    add = parser.add_subparsers(required=True).add_parser("inspect", help=purpose, description=purpose).add_argument
    add("model", metavar="MODEL", help="a folder or a hub name")
    add("--arch", type=_arch, help=f"such as sm75 (default: this machine's GPU, or sm{_ARCH_WITHOUT_GPU} without one)")
    add("--dtype", choices=_DTYPES, default="auto", help="as in vLLM (default: auto)")
    add("--tp", type=_ranks, default=1, metavar="N", help="the tensor-parallel size (default: 1)")
    add("--activations", choices=CHOICES["activations"], default="auto", help="the plugin's setting (default: auto)")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _forecast(arguments: argparse.Namespace) -> "Forecast":
    import torch  # here, so that --help answers at once

    from moe_quant_plugin import dispatch
    from moe_quant_plugin.inspection.forecast import Forecast, default_dtype
    from moe_quant_plugin.inspection.source import open_checkpoint
    from moe_quant_plugin.layers.policy import Policy, current_arch

    arch = arguments.arch
    if arch is None:
        arch = current_arch("cuda" if torch.cuda.is_available() else "cpu") or _ARCH_WITHOUT_GPU
    supported, named = dispatch.architecture(arch).dtypes, _DTYPES[arguments.dtype]
    checkpoint = open_checkpoint(arguments.model)
    dtype = getattr(torch, named) if named else default_dtype(checkpoint, supported)
    return Forecast(checkpoint, Policy(arch, dtype, Settings(arguments.activations)), arguments.tp)


def _print_plain(lines: Iterable[str], stream: TextIO) -> None:
    """Names come from the checkpoint, so characters that a terminal would act on are shown as escapes."""
    encoding = stream.encoding or "ascii"
    for line in lines:
        text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    from moe_quant_plugin.inspection import report

    try:
        forecast = _forecast(arguments)
    except (ValueError, OSError) as error:
        if arguments.json:
            print(json.dumps({"error": str(error)}))
        _print_plain([f"moe-quant: {error}"], sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(report.as_object(forecast), indent=2))
    else:
        _print_plain(report.as_lines(forecast), sys.stdout)
    return 0


if __name__ == "__main__":
    sys.exit(main())
