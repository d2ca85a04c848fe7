"""Write an architecture's quantized checkpoint, and its twin: a BF16 checkpoint of the dequantized weights."""

import inspect
import json
import re

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import CONFIG_MAPPING
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from zoo import configs, remote_config, tensors

# Towers, embeddings and heads. Routers and other narrow matrices stay in BF16 because of their shape.
ALWAYS_PLAIN = rf"{tensors.TOWERS}|embed|(^|\.)(lm_head|head|output)$"
MAX_WEIGHTS = 30_000_000
_ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.")


def write_pair(architecture, scheme, folder):
    """Returns the folders of the checkpoint and of its twin, both inside `folder`."""
    quantized, twin = folder / "quantized", folder / "twin"
    config = configs.config_json(architecture) | scheme.model_config
    _write_config(twin, config)

    listed = tensors.list_tensors(architecture, twin)
    if (size := sum(tensor.numel() for tensor in listed.values())) > MAX_WEIGHTS:
        largest = max(listed, key=lambda name: listed[name].numel())
        raise ValueError(f"{size} weights are not tiny; shrink {largest}, {tuple(listed[largest].shape)}, first")

    generator = torch.Generator().manual_seed(0)
    stored, dequantized, skipped = {}, {}, [*architecture.also_skipped, *scheme.also_skipped]
    for name, like in listed.items():
        module, values = name.removesuffix(".weight"), _random(name, like, generator)
        is_matrix = name.endswith(".weight") and values.dim() == 2
        if is_matrix and _is_quantized(architecture, scheme, module, values.shape):
            quantize = (_ROUTED_EXPERT.search(module) and scheme.quantize_experts) or scheme.quantize
            parts, values = quantize(values)
            stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
            dequantized[name] = values.bfloat16()
        else:
            stored[name] = dequantized[name] = _mark_plain(values) if values.is_floating_point() else values
            skipped += [module] if is_matrix else []

    quantization = scheme.config | ({scheme.skip_key: skipped} if scheme.skip_key else {})
    _write_config(quantized, config | {"quantization_config": quantization})
    for place, content in ((quantized, stored), (twin, dequantized)):
        content = {name: tensor.contiguous() for name, tensor in scheme.store(content).items()}
        save_file(content, place / "model.safetensors", metadata={"format": "pt"})
    return quantized, twin


def write_plain(architecture, folder):
    """A BF16 checkpoint that MXFP8 holds exactly, in any slice: each tensor is E4M3 codes times one power of two."""
    _, twin = write_pair(architecture, next(iter(architecture.schemes.values())), folder)
    content = load_file(twin / "model.safetensors")
    for name, tensor in content.items():
        if tensor.dim() > 1 and tensor.is_floating_point():
            scale = (tensor.float().abs().max() / 448).log2().ceil().exp2()
            content[name] = ((tensor / scale).to(torch.float8_e4m3fn).float() * scale).to(tensor.dtype)
    save_file(content, twin / "model.safetensors", metadata={"format": "pt"})
    return twin


def _is_quantized(architecture, scheme, module, shape):
    if any(pattern and re.search(pattern, module) for pattern in (ALWAYS_PLAIN, architecture.plain, scheme.plain)):
        return False
    if scheme.experts_only and not _ROUTED_EXPERT.search(module):
        return False
    rows, columns = shape
    return rows >= 64 and columns % 128 == 0


def _random(name, like, generator):
    """Rows and whole matrices differ in size, so that a scale used in the wrong place shows."""
    if not like.is_floating_point():
        return torch.zeros_like(like, device="cpu")
    noise = torch.randn(like.shape, generator=generator)
    if like.dim() < 2:
        return 0.1 * noise + (not name.endswith("bias"))
    row_sizes = 0.5 + torch.rand(*like.shape[:-1], 1, generator=generator)
    return noise * row_sizes * (0.7 + 0.6 * torch.rand((), generator=generator)) / like.shape[-1] ** 0.5


def _mark_plain(values):
    """BF16 with the lowest bit set. The mark survives any slicing and fusing, and dequantized values lack it."""
    return (values.bfloat16().view(torch.int16) | 1).view(torch.bfloat16)


def was_quantized(weight):
    """Whether any of these weights of a twin are quantized in the other checkpoint. Zeros may be padding."""
    return bool(((weight.bfloat16().view(torch.int16) & 1 == 0) & (weight != 0)).any())


def _write_config(folder, config):
    folder.mkdir(parents=True)
    if config["model_type"] not in CONFIG_MAPPING and config["model_type"] not in _CONFIG_REGISTRY:
        source = f"{inspect.getsource(remote_config)}\n\nConfig.model_type = {config['model_type']!r}\n"
        (folder / "remote_config.py").write_text(source)
        config = config | {"auto_map": {"AutoConfig": "remote_config.Config"}}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    # A few multimodal models look up their image token while they are built.
    Tokenizer(WordLevel({"<unk>": 0, "<image>": 1}, "<unk>")).save(str(folder / "tokenizer.json"))
    (folder / "added_tokens.json").write_text(json.dumps({"<|imgpad|>": 2}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
