"""vLLM's linear and MoE layers on our ops."""
