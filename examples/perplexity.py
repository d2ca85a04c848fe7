"""Measure a quantized model's perplexity in vLLM with the plugin, and compare it with transformers in float32.

transformers scores the original weights, which shows the cost of quantizing, and the dequantized ones, which shows any
error of the plugin's. The exit status is 1 if that exceeds 1%. Other options go to vLLM, as in `vllm serve`.
"""

import gc
import sys
from pathlib import Path
from typing import Any

import torch
from generate import start_engine, what_ran
from quantize import make_parser, prepare
from safetensors.torch import load_file
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_quant_plugin.testing import models
from moe_quant_plugin.testing.formats import FORMATS

TOLERANCE = 0.01


def dequantize(model: Any, folder: Path, format_name: str) -> None:
    """Give the original model the weights that `folder` stands for, without the plugin's reader."""
    stored = load_file(folder / "model.safetensors")
    matrices = [(module, matrix) for module, matrix in models.matrices(model) if module != "lm_head"]
    for module, matrix in tqdm(matrices, desc="Quantizing transformers' weights", unit=" matrices"):
        parts, values = FORMATS[format_name].quantize(matrix, module)
        if not all(torch.equal(stored[f"{module}.{suffix}"], tensor) for suffix, tensor in parts.items()):
            sys.exit(f"{module} in {folder} is not what the quantizer gives now; delete that folder and run again.")
        matrix.copy_(values)


@torch.no_grad()
def score_in_transformers(source: Path, folder: Path, format_name: str, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logprob of each token after the first, with the original weights and with the dequantized ones."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")

    def score() -> Tensor:
        return -torch.nn.functional.cross_entropy(
            models.compute_logits(model, tokens)[:-1], tokens[1:], reduction="none"
        )

    original = score()
    dequantize(model, folder, format_name)
    return original, score()


def score_in_vllm(engine: Any, tokens: list[int]) -> Tensor:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
    (result,) = engine.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)
    return torch.tensor([row[token].logprob for row, token in zip(result.prompt_logprobs[1:], tokens[1:], strict=True)])


def compare(original: Tensor, dequantized: Tensor, served: Tensor) -> None:
    before, wanted, got = (float((-logprobs.double().mean()).exp()) for logprobs in (original, dequantized, served))
    print(f"{before:9.3f}  transformers, original weights")
    print(f"{wanted:9.3f}  transformers, dequantized weights ({wanted / before - 1:+.2%} against the original)")
    print(f"{got:9.3f}  vLLM with the plugin ({got / wanted - 1:+.2%} against the dequantized weights)")
    plugin, quant = (served - dequantized).abs().mean(), (dequantized - original).abs().mean()
    print(f"A token's logprob moves by {quant:.4f} on average through quantizing, and by {plugin:.4f} through vLLM.")
    if not abs(got / wanted - 1) <= TOLERANCE:
        sys.exit(f"vLLM with the plugin is more than {TOLERANCE:.0%} from transformers with the same weights.")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_suffix(".txt"), help="a file to score")
    arguments, engine_words = parser.parse_known_args()
    if not arguments.text.is_file():
        parser.error(f"--text must name a file; got {arguments.text}")

    source, folder = prepare(arguments.model, arguments.format)
    tokens = AutoTokenizer.from_pretrained(folder).encode(arguments.text.read_text(encoding="utf-8"))
    if len(tokens) < 2:
        parser.error(f"{arguments.text} must hold at least two tokens")
    original, dequantized = score_in_transformers(source, folder, arguments.format, torch.tensor(tokens))
    gc.collect()
    engine = start_engine(str(folder), engine_words, {"max_model_len": len(tokens) + 1})
    served = score_in_vllm(engine, tokens)
    print(f"Perplexity of {arguments.model} as {arguments.format}, on {len(tokens)} tokens; {what_ran(engine)}.")
    compare(original, dequantized, served)


if __name__ == "__main__":
    main()
