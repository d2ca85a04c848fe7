"""Every kernel test runs on the host build, as Hopper and as Turing, and on the GPU where there is one."""

import os

import pytest

from host import H100, Guarded, HostDevice
from moe_quant_plugin.kernels.cards import ARCHITECTURES
from moe_quant_plugin.runtime import compiler
from moe_quant_plugin.runtime.gpu import gpu


@pytest.fixture(autouse=True)
def for_racecheck(monkeypatch):
    if os.environ.get("MOE_QUANT_TEST_SANITIZER") == "racecheck":  # see csrc/mainloop/sm90/pipeline.cuh
        options = compiler.options
        monkeypatch.setattr(compiler, "options", lambda arch: [*options(arch), "-DMQ_RELEASING_LANES=32"])


@pytest.fixture(params=["host", "turing", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    card = H100 if request.param == "host" else ARCHITECTURES[75].card
    guarded = Guarded(gpu(0) if request.param == "gpu" else HostDevice(card))
    yield guarded
    guarded.check_guards()
