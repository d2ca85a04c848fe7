"""`moe-quant compare`: a model with and without the plugin. Start at command.py. benchmarks/ builds on this code."""
