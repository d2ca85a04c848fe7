"""The `vllm` command on a CPU: `python -m moe_quant_plugin.testing.cpu serve MODEL --quantization moe_quant`."""

import runpy

from moe_quant_plugin.testing.cpu import use_cpu_engine

if __name__ == "__main__":
    use_cpu_engine()
    runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
