"""What vLLM features ask of our layers: LoRA, load balancing, token exchange and reloads."""
