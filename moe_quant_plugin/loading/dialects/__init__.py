"""Checkpoints as their tools write them. Nothing here needs vLLM or a GPU."""
