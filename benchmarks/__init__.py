"""Times the plugin, its peers in vLLM and the floor of the card in one run. Start at run.py."""
