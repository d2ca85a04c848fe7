"""Download a Granite MoE model, quantize it by rounding to nearest, and print the folder of the result.

The result is kept in the Hugging Face assets cache (HF_ASSETS_CACHE), so only the first run takes long.
"""

import argparse
import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import cached_assets_path, snapshot_download
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from moe_quant_plugin.testing.formats import FORMATS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHOICES = ("gptq-int4", "gptq-int8", "awq-int4", "fp8-block", "nvfp4")
SIDE_FILES = ("*.json", "*.txt", "*.jinja")  # The configs and the tokenizer.

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
# Granite stacks a layer's experts in two tensors. Quantized checkpoints hold their matrices one by one.
STACKS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def matrices(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The matrices to quantize in a stored tensor, by module. The embedding, routers and norms have none."""
    module = name.removesuffix(".weight")
    parent, _, leaf = module.rpartition(".")
    if leaf in ATTENTION:
        yield module, tensor
    elif parts := STACKS.get(leaf):
        for expert, stack in enumerate(tensor):
            for part, matrix in zip(parts, stack.chunk(len(parts)), strict=True):
                yield f"{parent}.experts.{expert}.{part}", matrix


def quantize(source: Path, target: Path, format_name: str) -> None:
    """Write the quantized form of the checkpoint in `source` into the folder `target`."""
    config = json.loads((source / "config.json").read_text())
    if config.get("model_type") != "granitemoe" or "quantization_config" in config:
        raise ValueError(f"it is not an unquantized model of type granitemoe; name one such as {MODEL}")
    tensors = {name: t for path in sorted(source.glob("*.safetensors")) for name, t in load_file(path).items()}
    chosen = {name: parts for name, tensor in tensors.items() if (parts := dict(matrices(name, tensor)))}
    if not any(".input_linear." in name for name in chosen):
        raise ValueError(f"no safetensors file holds the experts' input_linear; name a model saved like {MODEL}")

    scheme = FORMATS[format_name]
    stored = {name: tensor for name, tensor in tensors.items() if name not in chosen}
    work = [item for parts in chosen.values() for item in parts.items()]
    for module, matrix in tqdm(work, desc=f"Quantizing to {format_name}", unit=" matrices"):
        parts, _ = scheme.quantize(matrix.float(), module)
        stored |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in parts.items()}

    for path in (path for pattern in SIDE_FILES for path in source.glob(pattern)):
        if path.name != "model.safetensors.index.json":
            shutil.copyfile(path, target / path.name)
    config["quantization_config"] = scheme.config | ({scheme.skip_key: ["lm_head"]} if scheme.skip_key else {})
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(stored, target / "model.safetensors", metadata={"format": "pt"})


def prepare(model: str, format_name: str) -> tuple[Path, Path]:
    """The folders of a model and of its quantized form, which is cached by the source files' sizes and times."""
    try:
        source = Path(model).resolve()
        if not source.is_dir():
            source = Path(snapshot_download(model, allow_patterns=[*SIDE_FILES, "*.safetensors"]))
        files = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(source.iterdir())]
        version = hashlib.sha256(repr(files).encode()).hexdigest()[:8]
        target = cached_assets_path("moe-quant-plugin", Path(model).name or "model", version) / format_name
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:  # so that no partial result is cached
                (draft := Path(scratch, format_name)).mkdir()
                quantize(source, draft, format_name)
                draft.rename(target)
    except (ValueError, OSError, SafetensorError) as error:
        sys.exit(f"Cannot quantize {model}: {error}")
    return source, target


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """With the options that choose a model and a format."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--format", default=CHOICES[0], choices=CHOICES, help="default: %(default)s")
    return parser


if __name__ == "__main__":
    arguments = make_parser(__doc__).parse_args()
    print(prepare(arguments.model, arguments.format)[1])
