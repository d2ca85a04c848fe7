"""Chat with a real MoE model through vLLM with the plugin: on the GPU if there is one, and otherwise on the CPU.

The first run downloads Granite 3.1 1B-A400M (2.7 GB) and quantizes it. Other options go to vLLM, as in `vllm serve`.
"""

import sys
from collections.abc import Iterator
from typing import Any

from generate import start_engine, what_ran
from quantize import make_parser, prepare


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


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--prompt", action="append", help="send this in place of typed messages; may be repeated")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each reply (default: %(default)s)")
    arguments, engine_words = parser.parse_known_args()
    if arguments.max_tokens < 1:
        parser.error("--max-tokens must be at least 1")

    _, folder = prepare(arguments.model, arguments.format)
    print(f"Serving {arguments.model} as {arguments.format}, in {folder}", flush=True)
    engine = start_engine(str(folder), engine_words, {"max_model_len": 4096})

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
