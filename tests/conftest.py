"""Settings for the whole suite: the `gpu` marker, `--zoo-all`, Hypothesis, and threads under pytest-xdist."""

import os

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--zoo-all", action="store_true", help="run every case of tests/zoo, and not only CI's share")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
