"""The options of `moe-quant compare` that are its own. The option parser imports this, so it must not need torch."""

import argparse
import dataclasses
import importlib.resources
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_quant_plugin.cli.compare.sides import BadOption
from moe_quant_plugin.cli.compare.workload import Sizes

USAGE = "%(prog)s MODEL [--layers] [options] [vLLM's options]"
EPILOG = "Any other option goes to vLLM's engine, as in `vllm serve`. Give those after the model."
TOKENS = (1, 4, 16, 64, 256, 1024, 8192)
SIZES = tuple(field.name for field in dataclasses.fields(Sizes))

_MAX_SIZE = 2**20
_MAX_TEXT = 2**20  # characters; a longer file is tokenized for nothing


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= _MAX_SIZE):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {_MAX_SIZE}")
        return int(text)

    return parse


def _output(text: str) -> Path:
    """Checked now, so that a run of many minutes does not end without its file."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written; name a file in a folder that exists")
    return path


def _chart(text: str) -> Path:
    if Path(text).suffix not in (".svg", ".png"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .svg or .png")
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("it needs matplotlib; run pip install matplotlib")
    return _output(text)


def add_options(add: Callable[..., object]) -> None:
    def add_size(name: str, purpose: str, least: int = 1) -> None:
        default = getattr(Sizes, name)
        several: dict[str, Any] = {"nargs": "+"} if isinstance(default, tuple) else {}
        shown = " ".join(map(str, default)) if several else default
        add(_flag(name), type=_count(least), metavar="N", help=f"{purpose} (default: {shown})", **several)

    add("model", metavar="MODEL", help="a folder or a hub name")
    add("--layers", action="store_true", help="time the model's layers alone: on one GPU, and without its weights")
    add("--tp", type=_count(1), metavar="N", help="short for vLLM's --tensor-parallel-size")
    add_size("batch_sizes", "requests that decode together")
    add_size("input_len", "tokens in each of their prompts")
    add_size("output_len", "tokens that each of them makes", least=2)
    add_size("prefill_batch_sizes", "prompts that are prefilled together")
    add_size("prefill_len", "tokens in each of those")
    add_size("repeats", "timed runs of each load", least=3)
    add("--text", type=Path, metavar="FILE", help="UTF-8 text for the prompts and the answers (default: built in)")
    tokens = f"with --layers, the tokens in a call (default: {' '.join(map(str, TOKENS))})"
    add("--tokens", type=_count(1), nargs="+", metavar="N", help=tokens)
    add("--timeout", type=_count(1), default=3600, metavar="SECONDS", help="for any one step (default: 3600)")
    add("--json", type=_output, dest="json_file", metavar="FILE", help="write every sample and the verdict")
    add("--markdown", type=_output, metavar="FILE", help="write the report, to paste into a bug report")
    add("--chart", type=_chart, metavar="FILE", help="draw the speed-ups, as .svg or .png")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(arguments: argparse.Namespace) -> None:
    """Refuse what the chosen form would ignore, and a path that vLLM would look for on the hub."""
    if arguments.model.startswith(("/", ".")) and not Path(arguments.model).exists():
        raise BadOption(f"{arguments.model} does not exist; name a checkpoint's folder, or a model on the hub")
    if arguments.layers:
        if given := [_flag(name) for name in (*SIZES, "text") if getattr(arguments, name) is not None]:
            raise BadOption(f"--layers starts no engine; leave out {', '.join(given)}, and size its calls by --tokens")
    elif arguments.tokens:
        raise BadOption("argument --tokens: it needs --layers; an engine's loads take --batch-sizes and --prefill-len")
    named = arguments.json_file, arguments.markdown, arguments.chart, arguments.text
    files = [path.resolve() for path in named if path]
    if len(set(files)) < len(files):
        raise BadOption("--json, --markdown, --chart and --text must name different files")


def vllm_words(arguments: argparse.Namespace) -> tuple[str, ...]:
    words = tuple(arguments.vllm_words)
    if arguments.tp is None:
        return words
    if any(word.replace("_", "-").partition("=")[0] in ("-tp", "--tensor-parallel-size") for word in words):
        raise BadOption("argument --tp: give only it or --tensor-parallel-size")
    return (*words, f"--tensor-parallel-size={arguments.tp}")


def read_text(path: Path | None) -> str:
    if path is None:
        return importlib.resources.files(__package__).joinpath("text.txt").read_text("utf-8")
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(_MAX_TEXT + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise BadOption(f"argument --text: {path} cannot be read as UTF-8 ({error})") from None
    if not text.strip() or len(text) > _MAX_TEXT:
        raise BadOption(f"argument --text: {path} must have from 1 to {_MAX_TEXT:,} characters; a few pages are enough")
    return text
