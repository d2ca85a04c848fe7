"""Every kernel test runs on the host build and, where there is one, on the GPU."""

import pytest

from host import Guarded, HostDevice
from moe_quant_plugin.runtime.gpu import gpu


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    guarded = Guarded(HostDevice() if request.param == "host" else gpu(0))
    yield guarded
    guarded.check_guards()
