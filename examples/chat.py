"""Chat with a real MoE model through vLLM with the plugin: on the GPU if there is one, and otherwise on the CPU.

The first run downloads Granite 3.1 1B-A400M (2.7 GB). A model in 16 bits is quantized to FP8 as it loads. Other options
go to vLLM, as in `vllm serve`, so --quantization-config chooses other formats.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from generate import start_engine, what_ran
from quantize import CHOICES, MODEL, prepare
from transformers import PreTrainedConfig

ON_LOAD = {"linear": "fp8_per_block", "moe": "fp8_per_block", "ignore": ["*.gate"]}  # routers keep 16 bits


def typed_messages() -> Iterator[str]:
    print("Type a message. An empty line ends the chat.")
    try:
        while message := input("You: ").strip():
            yield message
    except EOFError:
        print()


def stream_reply(engine: Any, conversation: list[dict[str, str]], max_tokens: int) -> Iterator[str]:
    """The reply's text, piece by piece."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    prompt = engine.get_tokenizer().apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)
    if len(prompt) >= engine.model_config.max_model_len:
        sys.exit(f"\nThe conversation has grown to {len(prompt)} tokens; start again, or raise --max-model-len.")
    sampling = SamplingParams(temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA)
    core = engine.llm_engine
    core.add_request(str(len(conversation)), engine.renderer.render_cmpl([{"prompt_token_ids": prompt}])[0], sampling)
    while core.has_unfinished_requests():
        yield from (result.outputs[0].text for result in core.step())


def is_quantized(model: str) -> bool:
    try:
        config, _ = PreTrainedConfig.get_config_dict(model)
    except (ValueError, OSError) as error:
        sys.exit(f"Cannot load {model}: {error}")
    return "quantization_config" in config | (config.get("text_config") or {})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--format", choices=CHOICES, help="serve a checkpoint that quantize.py writes in this format")
    parser.add_argument("--prompt", action="append", help="send this in place of typed messages; may be repeated")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each reply (default: %(default)s)")
    arguments, engine_words = parser.parse_known_args()
    if arguments.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")

    model = str(prepare(arguments.model, arguments.format)[1]) if arguments.format else arguments.model
    print(f"Serving {model}", flush=True)
    on_load = None if is_quantized(model) else ON_LOAD
    engine = start_engine(model, engine_words, {"max_model_len": 4096, "quantization_config": on_load})

    conversation = []
    for message in arguments.prompt or typed_messages():
        if arguments.prompt:
            print(f"You: {message}")
        conversation.append({"role": "user", "content": message})
        print("Model: ", end="", flush=True)
        reply = ""
        for piece in stream_reply(engine, conversation, arguments.max_tokens):
            print(piece, end="", flush=True)
            reply += piece
        print()
        conversation.append({"role": "assistant", "content": reply})
    print(f"{what_ran(engine)}.")


if __name__ == "__main__":
    main()
