"""The soak notices each kind of fault in a stand-in server. tests/engine/test_serving.py runs it on the real one."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks.soak import __main__ as command
from benchmarks.soak import server
from benchmarks.soak.load import Traffic

FAULTY_SERVER = str(Path(__file__).with_name("faulty_server.py"))
SMALL = "--requests 16 --streams 2 --warm-up 2 --max-prompt 9 --max-tokens 9 --cancel-share 0 --max-growth 16"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:benchmarks.soak.load")  # Chat takes no token ids.


@pytest.fixture
def soak(monkeypatch, tmp_path, capsys):
    """Runs the command on a server with a fault. Gives the exit status and all that it printed."""
    # The server is the child of a shell, as vLLM's engine is a child of the process that is started.
    monkeypatch.setattr(command, "vllm_serve", lambda _: ["sh", "-c", '"$@"; exit', "-", sys.executable, FAULTY_SERVER])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def run(fault, *options):
        before = psutil.Process().children()
        status = command.main([fault, *SMALL.split(), "--log", str(tmp_path / "log"), *options])
        assert set(psutil.Process().children()) <= set(before)
        return status, "".join(capsys.readouterr())

    return run


def test_a_server_that_grows_only_in_the_warm_up_passes(soak):
    status, output = soak("cache", "--cancel-share", "0.5")
    assert status == 0, output
    assert 3 < int(re.search(r"^16 requests, (\d+) cancelled", output, re.MULTILINE)[1]) < 13
    assert "PASSED" in output


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("crash", "", "no such model\nFAILED: the server ended with status 1"),
        ("status", "", "FAILED: a request of .* InternalServerError"),
        ("event", "", "FAILED: .* the engine is dead"),
        ("broken", "", "FAILED: a request of .*Error"),
        ("short", "", "FAILED: .* the stream ended after"),
        ("abort", "", "FAILED: .* finish reason abort"),
        ("nan", "", "FAILED: .* a logprob is not finite"),
        ("drift", "", r"FAILED: the idle server gave \[-1.0.* now gives \[-2.0"),
        ("leak", "", "FAILED: resident memory grew by"),
        ("hang", "--timeout 3", "FAILED: .*Timeout"),
        ("stuck", "--timeout 3", "FAILED: the server still holds 1 requests"),
        ("none", "--max-prompt 60", "FAILED: the model takes 64 tokens"),
    ],
)
def test_a_fault_fails_the_soak(soak, fault, options, message):
    status, output = soak(fault, *options.split())
    assert status == 1
    assert re.search(message, output), output


@pytest.mark.parametrize(("visible", "failing"), [(None, "1"), ("3,GPU-5e", "GPU-5e"), ("2,0", None)])
def test_growth_on_a_visible_gpu_fails_the_soak(soak, monkeypatch, visible, failing):
    used = {0: 2**30, 1: 2**30, 2: 2**30, 3: 2**30}

    def memory_info(card):
        used[1] += 2**25
        return SimpleNamespace(used=used[card])

    nvml = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetHandleByUUID={"GPU-5e": 1}.get,
        nvmlDeviceGetMemoryInfo=memory_info,
    )
    monkeypatch.setattr(server, "pynvml", nvml)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    status, output = soak("none")
    assert status == bool(failing)
    assert (f"FAILED: GPU {failing} memory grew by 64.0 MiB" if failing else "PASSED") in output


def test_traffic_is_seeded_and_mixed():
    requests, again, other = (list(Traffic(seed, 64, 16, 0.1).mixed(2000)) for seed in (1, 1, 2))
    assert requests == again != other
    assert {len(request.prompt) for request in requests} == set(range(1, 65))
    assert {request.max_tokens for request in requests} == set(range(1, 17))
    cancelled = [request for request in requests if request.cancel_after is not None]
    assert 150 < len(cancelled) < 250
    assert all(request.cancel_after < request.max_tokens for request in cancelled)
    assert {0, 1, 2} < {request.cancel_after for request in cancelled}


@pytest.mark.parametrize("option", ["--streams=0", "--cancel-share=2", "--max-growth=nan", "--timeout=0", "--port=1"])
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit):
        command.parse_arguments([option])
    assert option.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_server_never_falls_back_and_keeps_other_settings(capsys):
    given = '{"other": 1, "moe_quant": {"activations": "int8"}}'
    merged = '{"other": 1, "moe_quant": {"activations": "int8", "fallback": "never"}}'
    assert command.parse_arguments([])[2] == ["--additional-config", '{"moe_quant": {"fallback": "never"}}']
    assert command.parse_arguments(["--additional-config", given])[2] == ["--additional-config", merged]
    for refused in ('={"moe_quant": {"fallback": "auto"}}', ".moe_quant.fallback=auto", "=[]"):
        with pytest.raises(SystemExit):
            command.parse_arguments([f"--additional-config{refused}"])
        assert "--additional-config" in capsys.readouterr().err.splitlines()[-1]
