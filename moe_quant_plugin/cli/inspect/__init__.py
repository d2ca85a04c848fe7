"""What `moe-quant inspect` works out from a config and safetensors headers, with the code that loads them."""
