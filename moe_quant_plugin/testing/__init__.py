"""Tiny quantized checkpoints with known logits, and vLLM on a CPU. Importing this changes nothing in vLLM."""

from moe_quant_plugin.testing.checkpoint import write_checkpoint
from moe_quant_plugin.testing.cpu import use_cpu_engine

__all__ = ["use_cpu_engine", "write_checkpoint"]
