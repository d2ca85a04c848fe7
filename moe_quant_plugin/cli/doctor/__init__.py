"""`moe-quant doctor`: whether this installation and this machine can serve."""
