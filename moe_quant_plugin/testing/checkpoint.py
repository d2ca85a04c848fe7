"""Write a tiny quantized MoE checkpoint, together with the logits that it should give."""

import itertools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from moe_quant_plugin.testing import models
from moe_quant_plugin.testing.formats import FORMATS, Format

# Where a model's published checkpoints name things otherwise than transformers does.
_NAMES_ON_DISK = {
    "mixtral": {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "granitemoe": {
        ".router": ".router.layer",
        ".experts.gate_up_proj": ".input_linear.weight",
        ".experts.down_proj": ".output_linear.weight",
    },
}


def write_checkpoint(
    folder: Path | str,
    architecture: str = "qwen3_moe",
    quantization: str | None = "gptq-int4",
    *,
    seed: int = 0,
    shards: int = 1,
    quantize_lm_head: bool = False,
    kv_cache_scales: bool = False,
) -> Path:
    """Fill an empty or new folder with a random two-layer model and a tokenizer, and return the folder.

    Beside them goes `expected.tensors`, a safetensors file with a prompt (`input_ids`) and its `logits`, computed
    by transformers in float32 from the dequantized weights.

    Args:
        architecture: qwen3_moe, mixtral, gpt_oss, deepseek_v3, glm4_moe or granitemoe.
        quantization: gptq-int4, gptq-int8, gptq-int4-act-order, awq-int4, fp8-block, fp8-tensor, nvfp4, mxfp4,
            or None for BF16.
        shards: How many safetensors files share the tensors.
        kv_cache_scales: Add `k_scale` and `v_scale` for each layer, as checkpoints made for an FP8 KV cache do.
    """
    folder = Path(folder)
    _check_choice("architecture", architecture, models.ARCHITECTURES)
    _check_choice("quantization", quantization, [*FORMATS, None])
    if architecture == "gpt_oss":
        _check_choice("quantization of gpt_oss", quantization, ["mxfp4"])
    if quantize_lm_head:
        _check_choice("quantization of lm_head", quantization, [n for n, f in FORMATS.items() if not f.experts_only])
    if quantize_lm_head and architecture == "granitemoe":
        raise ValueError("granitemoe ties its head to the embedding; leave quantize_lm_head out")
    if kv_cache_scales and architecture == "deepseek_v3":
        raise ValueError("deepseek_v3 caches no separate keys and values; leave kv_cache_scales out")
    if not 1 <= shards <= 16:
        raise ValueError(f"shards must be from 1 to 16; got {shards}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use; name a new or empty folder")

    generator = torch.Generator().manual_seed(seed)
    model = models.build_model(architecture, generator)
    scheme = FORMATS[quantization] if quantization else None
    quantized = _quantize(model, scheme, quantize_lm_head) if scheme else {}
    prompt = torch.randperm(models.VOCABULARY, generator=generator)[: models.PROMPT_LENGTH]
    models.fit_routers(model, prompt, generator)

    tensors = _stored_tensors(model, quantized)
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if kv_cache_scales:
        for layer, part in itertools.product(range(model.config.num_hidden_layers), "kv"):
            scale = 0.02 + 0.02 * torch.rand((), generator=generator)  # vLLM keeps it in the model's dtype.
            tensors[f"model.layers.{layer}.self_attn.{part}_proj.{part}_scale"] = scale.bfloat16().float()
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    if scheme:
        config["quantization_config"] = _quantization_config(model, scheme, quantized)
        if kv_cache_scales and scheme.config["quant_method"] == "modelopt":  # vLLM reads its scales only if told.
            config["quantization_config"]["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}

    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)
    _write_shards(folder, {_name_on_disk(architecture, name): t for name, t in tensors.items()}, shards)
    _write_tokenizer(folder)
    save_file({"input_ids": prompt, "logits": models.compute_logits(model, prompt)}, folder / "expected.tensors")
    return folder


def _check_choice(what: str, value: str | None, choices: Collection[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{value!r} is no {what} that can be written; choose from {', '.join(map(str, choices))}")


def _quantize(model: Any, scheme: Format, lm_head: bool) -> dict[str, dict[str, Tensor]]:
    """Each quantized module's tensors. The model is left with the dequantized weights."""
    quantized = {}
    for name, matrix in models.matrices(model):
        if lm_head if name == "lm_head" else ".experts." in name or not scheme.experts_only:
            quantized[name], values = scheme.quantize(matrix.contiguous(), name)
            matrix.copy_(values)
    return quantized


def _stored_tensors(model: Any, quantized: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    if model.config.model_type == "granitemoe" and not quantized:
        return tensors
    # transformers stacks the experts; other checkpoints hold them one by one.
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("_proj")}
    stacks: dict[str, list[dict[str, Tensor]]] = {}
    for name, matrix in models.matrices(model):
        tensors.pop(f"{name}.weight", None)
        parts = quantized.get(name, {"weight": matrix.bfloat16()})
        if model.config.model_type == "gpt_oss" and name in quantized:
            experts, _, projection = name.rsplit(".", 2)
            stacks.setdefault(f"{experts}.{projection}", []).append(parts)
        else:
            tensors |= {f"{name}.{suffix}": tensor for suffix, tensor in parts.items()}
    for name, stack in stacks.items():
        tensors[f"{name}_blocks"] = torch.stack([parts["weight"] for parts in stack]).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = torch.stack([parts["weight_scale"] for parts in stack])
    return tensors


def _name_on_disk(architecture: str, name: str) -> str:
    for ours, theirs in _NAMES_ON_DISK.get(architecture, {}).items():
        name = name.replace(ours, theirs)
    return name


def _quantization_config(model: Any, scheme: Format, quantized: Collection[str]) -> dict[str, Any]:
    config = dict(scheme.config)
    if config["quant_method"] in ("gptq", "awq"):
        config["lm_head"] = "lm_head" in quantized
    if scheme.skip_key:
        plain = [name for name, _ in models.matrices(model) if name not in quantized] + list(models.routers(model))
        config[scheme.skip_key] = [_name_on_disk(model.config.model_type, name) for name in plain]
    return config


def _write_shards(folder: Path, tensors: dict[str, Tensor], shards: int) -> None:
    """Tensors are dealt out in turn, so a layer's codes and scales land in different files."""
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    places = dict(zip(sorted(tensors), itertools.cycle(files if shards > 1 else ["model.safetensors"]), strict=False))
    for file in set(places.values()):
        shard = {name: tensors[name].contiguous() for name, place in places.items() if place == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    if shards > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})


def _write_tokenizer(folder: Path) -> None:
    """Printable ASCII, a character a token. Syllables fill the vocabulary, so that any output can be printed."""
    from tokenizers import Tokenizer, decoders
    from tokenizers.models import BPE

    syllables = map("".join, itertools.product(" ", "bcdfghjklmnprstvz", "aeiou", ["", "n"]))
    tokens = [*map(chr, range(32, 127)), *syllables][: models.VOCABULARY]
    tokenizer = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
