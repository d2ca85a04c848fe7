"""What to launch: cards, tiles, the cost model and the kernels' specifications."""
