"""Generate text through vLLM with the plugin: on the GPU if there is one, and otherwise on the CPU reference.

Without a model, this writes a tiny GPTQ checkpoint of random weights, whose text means nothing.
Other options go to vLLM, as in `vllm serve`; give them after the model.
"""

import argparse
import os
import sys
import tempfile
from typing import Any

import torch

from moe_quant_plugin.testing import use_cpu_engine, write_checkpoint

# A small KV cache, so that the tiny model does not reserve most of the GPU's memory, as vLLM does by default.
TINY_ENGINE = {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.03}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--prompt", default="A mixture of experts is")
    parser.add_argument("--max-tokens", type=int, default=24)
    # The model comes first or not at all, or the value of one of vLLM's options could pass for it.
    words = sys.argv[1:]
    model = words.pop(0) if words and not words[0].startswith("-") else None
    parser.usage = "%(prog)s [MODEL] [--prompt TEXT] [--max-tokens N] [vLLM's options]"
    arguments, engine_words = parser.parse_known_args(words, argparse.Namespace(model=model))
    if not arguments.prompt or arguments.max_tokens < 1:
        parser.error("the prompt must not be empty, and --max-tokens must be at least 1")
    return arguments, engine_words


def start_engine(model: str, words: list[str], defaults: dict[str, Any]) -> Any:
    """A quiet engine in this process. `words` are vLLM's options, which override `defaults`."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    on_gpu = torch.cuda.device_count() > 0
    if not on_gpu:
        use_cpu_engine()

    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(usage=argparse.SUPPRESS))
    parser.set_defaults(model=model, quantization="moe_quant", max_num_seqs=1, enforce_eager=not on_gpu, **defaults)
    try:
        return LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args(words)))
    except (ValueError, OSError) as error:
        sys.exit(f"Cannot load {model}: {error}")


def count_plugin_layers(model: torch.nn.Module) -> int:
    methods = (type(getattr(layer, "quant_method", None)) for layer in model.modules())
    return sum(method.__module__.startswith("moe_quant_plugin.") for method in methods)


def what_ran(engine: Any) -> str:
    on_gpu = torch.cuda.device_count() > 0
    where = f"the CUDA kernels, on {torch.cuda.get_device_name()}" if on_gpu else "the CPU reference (no GPU found)"
    return f"{engine.apply_model(count_plugin_layers)[0]} quantized layers ran {where}"


def main() -> None:
    arguments, engine_words = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or str(write_checkpoint(folder, "qwen3_moe", "gptq-int4"))
        print(f"Model: {arguments.model or 'a tiny Qwen3-MoE with random weights, GPTQ 4-bit'}", flush=True)
        engine = start_engine(model, engine_words, {"max_model_len": 1024} | ({} if arguments.model else TINY_ENGINE))

        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=arguments.max_tokens)
        (result,) = engine.generate([arguments.prompt], sampling, use_tqdm=False)

    print(f"Prompt: {arguments.prompt}")
    print(f"Output: {result.outputs[0].text}")
    print(f"Generated {len(result.outputs[0].token_ids)} tokens; {what_ran(engine)}.")


if __name__ == "__main__":
    main()
