"""`python -m moe_quant_plugin.cli`."""

import sys

from moe_quant_plugin.cli import main

sys.exit(main())
