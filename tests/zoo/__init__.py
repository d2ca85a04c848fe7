"""The model zoo: every MoE architecture that vLLM has, built tiny and compared with its dequantized twin."""
