"""The two sides of a comparison, and the error for a bad option."""

PLUGIN, STOCK = "plugin", "stock"
# The plugin runs first, so that a cold disk cache counts against its start-up time and never against stock's.
SIDES = (PLUGIN, STOCK)
TITLES = {PLUGIN: "The plugin", STOCK: "Stock vLLM"}


class BadOption(ValueError):
    """The command line is wrong. The command exits with status 2."""
