"""Start `vllm serve` with the plugin on 127.0.0.1, keep it under load, and fail on any error or on memory growth.

It uses the GPU if there is one, and otherwise the CPU engine. Without a model, it writes a tiny GPTQ checkpoint.
Other options go to `vllm serve`; give them after the model.
"""

import argparse
import dataclasses
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.soak.run import Plan, soak
from benchmarks.soak.server import Failure, serving, vllm_serve
from moe_quant_plugin.testing import write_checkpoint

# Random prompts share no prefix, and the index of a cache that is still filling would pass for a leak.
SERVE_OPTIONS = ["--quantization", "moe_quant", "--no-enable-prefix-caching"]


def parse_arguments(words: list[str]) -> tuple[argparse.Namespace, Plan, list[str]]:
    parser = argparse.ArgumentParser(
        usage="python -m benchmarks.soak [MODEL] [options] [vLLM's options]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    fields = dataclasses.fields(Plan)
    for field in fields:
        flag, text = f"--{field.name.replace('_', '-')}", f"{field.metadata['help']} (default: %(default)s)"
        parser.add_argument(flag, type=type(field.default), default=field.default, metavar="N", help=text)
    parser.add_argument(
        "--timeout", type=float, default=900, help="seconds of silence that are an error (default: 900)"
    )
    parser.add_argument("--log", type=Path, default="build/soak.log", help="the server's log (default: %(default)s)")
    parser.add_argument(
        "--additional-config", "--additional_config", type=json.loads, default={}, metavar="JSON", help="vLLM's"
    )
    # The model comes first or not at all, or the value of one of vLLM's options could pass for it.
    model = words[0] if words and not words[0].startswith("-") else None
    arguments, serve_words = parser.parse_known_args(words[bool(model) :], argparse.Namespace(model=model))
    if taken := {"--host", "--port", "--uds", "--api-key"} & {word.partition("=")[0] for word in serve_words}:
        parser.error(f"the server gets a free port on 127.0.0.1 and no key; leave out {', '.join(sorted(taken))}")
    if any(word.replace("_", "-").startswith("--additional-config.") for word in serve_words):
        parser.error("give --additional-config as one JSON object, so that the soak can add its own setting")
    config = arguments.additional_config
    if not isinstance(config, dict) or not isinstance(settings := config.get("moe_quant", {}), dict):
        parser.error('--additional-config must be an object such as {"moe_quant": {"activations": "int8"}}')
    # A layer that is left to vLLM would test vLLM's kernels under the plugin's name.
    if settings.get("fallback", "never") != "never":
        parser.error("the soak always sets fallback to never; leave that out of --additional-config")
    serve_words += ["--additional-config", json.dumps(config | {"moe_quant": settings | {"fallback": "never"}})]
    if not arguments.timeout > 0:
        parser.error(f"--timeout must be above 0; got {arguments.timeout}")
    try:
        return arguments, Plan(**{field.name: getattr(arguments, field.name) for field in fields}), serve_words
    except ValueError as error:
        parser.error(str(error))


def main(words: list[str]) -> int:
    arguments, plan, serve_words = parse_arguments(words)
    on_gpu = torch.cuda.device_count() > 0
    arguments.log.parent.mkdir(parents=True, exist_ok=True)
    print(f"Starting the server on the {'GPU' if on_gpu else 'CPU engine'}; its log is {arguments.log}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [*vllm_serve(on_gpu), arguments.model or str(write_checkpoint(folder)), *SERVE_OPTIONS, *serve_words]
        try:
            with serving(command, os.environ, arguments.log, arguments.timeout) as server:
                soak(server, plan)
        except Failure as failure:
            ending = arguments.log.read_text(errors="replace").splitlines()[-20:]
            print(f"The end of {arguments.log}:", *ending, f"FAILED: {failure}", sep="\n", file=sys.stderr)
            return 1
    print(
        f"PASSED: {plan.requests} requests in {plan.streams} streams, no error, growth within {plan.max_growth:g} MiB"
    )
    return 0


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # The server is in a session of its own, and would be left running.
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
