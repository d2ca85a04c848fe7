"""Fitting the cost model's constants. `__main__.py` is the command."""
