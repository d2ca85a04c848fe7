"""Engines run on the GPU if there is one, and otherwise, or under the marker `cpu_engine`, on the CPU."""

from collections.abc import Callable, Iterator

import pytest
import torch

from engine_server import EngineServer

pytest.register_assert_rewrite("engine_checks")


@pytest.fixture
def device(request: pytest.FixtureRequest) -> str:
    return "cuda" if torch.cuda.is_available() and not request.node.get_closest_marker("cpu_engine") else "cpu"


@pytest.fixture(scope="session")
def server_for(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Callable[[str], EngineServer]]:
    servers: dict[str, EngineServer] = {}

    def find(device: str) -> EngineServer:
        if device not in servers:
            servers[device] = EngineServer(device, tmp_path_factory.mktemp(f"{device}-engines"))
        return servers[device]

    yield find
    for server in servers.values():
        server.close()


@pytest.fixture
def engines(server_for: Callable[[str], EngineServer], device: str) -> EngineServer:
    return server_for(device)
