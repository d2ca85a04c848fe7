"""Quantizing on load: vLLM's `--quantization-config`, with vLLM's quantizers and our kernels."""
