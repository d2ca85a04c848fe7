"""A server on the loopback interface: starting it, asking how it is, and ending it."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml
import torch
from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
_POLL_SECONDS = 0.1
_QUEUES = ("vllm:num_requests_running", "vllm:num_requests_waiting")


class Failure(Exception):
    """The server did something wrong."""


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    timeout: float

    def get(self, path: str) -> str:
        try:
            with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=self.timeout)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                if response.status != 200:
                    raise Failure(f"{path} answered with status {response.status}")
                return response.read().decode()
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"{path} did not answer: {error!r}") from error

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + self.timeout
        while self.process.poll() is None:
            with contextlib.suppress(Failure):
                self.get("/health")
                return
            if time.monotonic() > deadline:
                raise Failure(f"the server did not come up in {self.timeout:g} s")
            time.sleep(_POLL_SECONDS)
        raise Failure(f"the server ended with status {self.process.returncode} before it came up")

    def wait_until_idle(self) -> None:
        """Cancelled requests outlive their connections for a moment, but must not stay."""
        deadline = time.monotonic() + self.timeout
        while held := self._requests_held():
            if time.monotonic() > deadline:
                raise Failure(f"the server still holds {held:g} requests, {self.timeout:g} s after the last one ended")
            time.sleep(_POLL_SECONDS)
        self.get("/health")

    def _requests_held(self) -> float:
        families = text_string_to_metric_families(self.get("/metrics"))
        counts = [sample.value for family in families if family.name in _QUEUES for sample in family.samples]
        if not counts:
            raise Failure("/metrics does not count the running requests; leave out --disable-log-stats")
        return sum(counts)

    def memory(self) -> dict[str, float]:
        """MiB by kind: the resident memory of all the server's processes, and what is in use on each GPU."""
        root, resident = psutil.Process(self.process.pid), 0
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                resident += process.memory_info().rss
        return {kind: size / 2**20 for kind, size in ({"resident": resident} | _gpu_bytes()).items()}


def _gpu_bytes() -> dict[str, int]:
    """A card counts as a whole, since NVML cannot name a container's processes. torch would make a context on it."""
    if not (count := torch.cuda.device_count()):
        return {}
    pynvml.nvmlInit()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    used = {}
    for name in map(str.strip, visible.split(",")[:count] if visible else map(str, range(count))):
        card = (
            pynvml.nvmlDeviceGetHandleByIndex(int(name)) if name.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(name)
        )
        used[f"GPU {name}"] = pynvml.nvmlDeviceGetMemoryInfo(card).used
    return used


def vllm_serve(on_gpu: bool) -> list[str]:
    return [sys.executable, "-m", "vllm.entrypoints.cli.main" if on_gpu else "moe_quant_plugin.testing.cpu", "serve"]


@contextlib.contextmanager
def serving(command: list[str], environment: Mapping[str, str], log: Path, timeout: float) -> Iterator[Server]:
    """Run a command that takes `--host` and `--port`. Yields once it is healthy, and then ends all that it started."""
    with socket.socket() as holder, log.open("w") as output:
        # Bound but not listening: the server may bind the port too, and the system deals it to nobody else meanwhile.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        port = holder.getsockname()[1]
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            env={**environment, "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            server = Server(process, port, timeout)
            server.wait_until_healthy()
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
