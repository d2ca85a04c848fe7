"""The benchmarks' meter, with the host build in place of the GPU."""

import torch

from benchmarks.meter import Meter
from host import H100, HostDevice
from moe_quant_plugin.runtime.emulation import emulated_card


class CpuMeter(Meter):
    """Makes the calls, and invents their time."""

    device = torch.device("cpu")
    distributed_backend = "gloo"

    def __init__(self, card=H100):
        self._devices = {None: HostDevice(card), 75: HostDevice(emulated_card(card, 75))}
        self.runtime_without_pdl = HostDevice(card)

    def card(self):
        return "CPU"

    def runtime(self, emulate=None):
        return self._devices[emulate]

    def engine_options(self):
        return {"enforce_eager": True}

    def has_fp8(self):
        return self.runtime().card.arch >= 89

    def synchronize(self):
        """Calls on the CPU are done when they return."""

    def release_memory(self):
        """Nothing is cached."""

    def memory(self):
        return 0, 0

    def seconds(self, call):
        call()
        return 0.5

    def graph_samples(self, calls, sweeps_l2=False):
        for call in calls:
            call()
        return 3 * [1 + 64 / len(calls)]

    def interleaved_microseconds(self, sequences):
        return [1 + place for place in range(len(sequences))]

    def host_microseconds(self, call):
        return self.graph_microseconds([call])
