"""`vllm serve` as a user starts it, answering completion requests on the loopback interface."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import time

import pytest

from engine_checks import LIMIT, command_line, engine_options, expected, token_errors
from engine_server import HANG_SECONDS, engine_environment, stop_process_group
from moe_quant_plugin.testing import write_checkpoint

HOST = "127.0.0.1"


def request(port, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=HANG_SECONDS)) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, content, {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.fixture
def port():
    """Bound but not listening: the server may bind it too, and the system deals it to no other engine meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def serving(folder, device, port, scratch):
    """Yields once the server is healthy."""
    vllm = "vllm.entrypoints.cli.main" if device == "cuda" else "moe_quant_plugin.testing.cpu"
    options = engine_options(device, compiled=True) | {"host": HOST, "port": port, "max_logprobs": 256}
    with (scratch / "serve.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", vllm, "serve", folder, *command_line(options)],
            env=engine_environment(device, scratch),
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + HANG_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ConnectionError):
                if request(port, "/health")[0] == 200:
                    break
            time.sleep(0.5)
        else:
            pytest.fail("the server did not come up")
        yield
    finally:
        stop_process_group(server)
        print((scratch / "serve.log").read_text()[-8000:])


def test_completions(device, port, tmp_path):
    # Stock vLLM refuses activation order, so no other code than the plugin's can be answering.
    folder = write_checkpoint(tmp_path / "model", quantization="gptq-int4-act-order")
    prompt, logits = expected(folder)
    with serving(folder, device, port, tmp_path):
        scored = request(port, "/v1/completions", {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 256})
        sampled = request(port, "/v1/completions", {"prompt": "Hello", "max_tokens": 8, "seed": 1})
    assert (scored[0], sampled[0]) == (200, 200), (scored[1][:500], sampled[1])

    rows = json.loads(scored[1])["choices"][0]["prompt_logprobs"][1:]
    assert len(rows) == len(prompt) - 1
    assert token_errors([[row[str(token)]["logprob"] for token in range(256)] for row in rows], logits).max() < LIMIT
    answer = json.loads(sampled[1])
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (5, 8)
    assert len(answer["choices"][0]["text"]) >= 8
