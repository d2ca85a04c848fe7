"""Starts real vLLM engines for the tests, each in a process of its own.

Importing vLLM takes far longer than starting an engine on a tiny model. So one server imports it, then forks for
each job: a line of JSON on its input, answered by the child's exit status on its output.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

HANG_SECONDS = 600
CUDA_ERROR_NOT_INITIALIZED = 3

CPU_MODULES = [
    "moe_quant_plugin.testing.cpu.worker",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.common.cli_args",
    "vllm.v1.worker.cpu.standalone_model_runner",
]
MODELS = [
    "Qwen3MoeForCausalLM",
    "MixtralForCausalLM",
    "GptOssForCausalLM",
    "DeepseekV3ForCausalLM",
    "Glm4MoeForCausalLM",
    "Glm4MoeMTPModel",
    "GraniteMoeForCausalLM",
]


class EngineError(Exception):
    """A job failed. The message is the end of its log, and `cause` the message of the exception that ended it."""

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def engine_environment(device: str, folder: Path) -> dict[str, str]:
    """For a process that runs vLLM: offline, on one thread, with its hub cache and compile cache in `folder`."""
    environment = os.environ | {
        "HF_ASSETS_CACHE": str(folder / "assets"),
        "HF_HOME": str(folder / "huggingface"),
        "HF_HUB_CACHE": str(folder / "hub"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_CACHE_ROOT": str(folder / "vllm"),
    }
    if device == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "-1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    return environment


class EngineServer:
    """The tests' end of the server."""

    def __init__(self, device: str, folder: Path) -> None:
        self.device, self._folder, self._jobs = device, folder, 0
        environment = engine_environment(device, folder)
        self.hub_cache = Path(environment["HF_HUB_CACHE"])
        with (folder / "server.log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, __file__, device],
                env=environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
                start_new_session=True,
            )

    def run(self, job: str, **arguments: Any) -> Any:
        """Call a function of engine_jobs.py in a new process. Arguments and result travel as JSON."""
        self._jobs += 1
        log, result = (self._folder / f"{self._jobs}.{suffix}" for suffix in ("log", "json"))
        request = {"job": job, "arguments": arguments, "log": log, "result": result}
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request, default=str), file=self._process.stdin)
        status = self._process.stdout.readline().strip()
        if status != "0":
            log = log if status else self._folder / "server.log"
            message = f"status {status or 'unknown'}; the end of {log}:\n{log.read_text()[-8000:]}"
            raise EngineError(message, result.read_text() if result.exists() else "")
        return json.loads(result.read_text())

    def close(self) -> None:
        stop_process_group(self._process)


def stop_process_group(leader: subprocess.Popen) -> None:
    """End a process that has its own session, with all that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError):
        leader.communicate()


def import_models() -> None:
    """Given a model's class, vLLM need not start another interpreter to inspect it."""
    from vllm import ModelRegistry

    for name in MODELS:
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def import_cpu_engine() -> None:
    from moe_quant_plugin.testing import use_cpu_engine

    use_cpu_engine()
    for module in CPU_MODULES:
        importlib.import_module(module)
    import_models()


def cuda_has_started() -> bool:
    return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED


def run_job(device: str, job: str, arguments: dict[str, Any], log: str, result: str) -> int:
    import engine_jobs

    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.alarm(HANG_SECONDS)
    try:
        if device == "cuda":
            import_models()
        Path(result).write_text(json.dumps(getattr(engine_jobs, job)(**arguments)))
    except BaseException as error:
        traceback.print_exc()
        Path(result).write_text(str(error))
        return 1
    finally:
        for rank in multiprocessing.active_children():
            rank.kill()
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def serve(device: str, bare: bool) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if device == "cpu":
        import_cpu_engine()
    elif not bare:
        # CUDA does not survive a fork. Should even this import start it, begin again and leave all to the jobs.
        importlib.import_module("vllm.entrypoints.llm")
        if cuda_has_started():
            os.dup2(replies.fileno(), 1)
            os.execv(sys.executable, [sys.executable, __file__, device, "bare"])
    gc.freeze()  # Or half of each job goes to collections that walk these modules.
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            replies.close()
            os._exit(run_job(device, **json.loads(line)))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1], bare="bare" in sys.argv[2:])
