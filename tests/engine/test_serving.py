"""`vllm serve` as a user starts it, answering completion requests on the loopback interface."""

import contextlib
import http.client
import json
import math

from benchmarks.soak.run import Plan, soak
from benchmarks.soak.server import HOST, serving, vllm_serve
from engine_checks import LIMIT, command_line, engine_options, expected, token_errors
from engine_server import HANG_SECONDS, engine_environment
from moe_quant_plugin.testing import write_checkpoint


def request(port, path, body):
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=HANG_SECONDS)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextlib.contextmanager
def started(folder, device, scratch):
    options = engine_options(device, compiled=True) | {"max_logprobs": 256}
    command = [*vllm_serve(on_gpu=device == "cuda"), folder, *command_line(options)]
    try:
        with serving(command, engine_environment(device, scratch), scratch / "serve.log", HANG_SECONDS) as server:
            yield server
    finally:
        print((scratch / "serve.log").read_text()[-8000:])


def test_completions_after_a_short_soak(device, tmp_path):
    # Stock vLLM refuses activation order, so no other code than the plugin's can be answering.
    folder = write_checkpoint(tmp_path / "model", quantization="gptq-int4-act-order")
    prompt, logits = expected(folder)
    with started(folder, device, tmp_path) as server:
        # Other tests share the GPU, so its memory says nothing here.
        soak(server, Plan(12, streams=6, warm_up=0, max_prompt=40, max_tokens=6, cancel_share=0.3, max_growth=math.inf))
        scored = request(server.port, "/v1/completions", {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 256})
        sampled = request(server.port, "/v1/completions", {"prompt": "Hello", "max_tokens": 8, "seed": 1})
    assert (scored[0], sampled[0]) == (200, 200), (scored[1][:500], sampled[1])

    rows = json.loads(scored[1])["choices"][0]["prompt_logprobs"][1:]
    assert len(rows) == len(prompt) - 1
    assert token_errors([[row[str(token)]["logprob"] for token in range(256)] for row in rows], logits).max() < LIMIT
    answer = json.loads(sampled[1])
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (5, 8)
    assert len(answer["choices"][0]["text"]) >= 8
