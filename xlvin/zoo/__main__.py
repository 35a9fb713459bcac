"""Run RL Baselines3 Zoo's scripts with `XLVIN` registered as an algorithm: `python -m xlvin.zoo train --algo xlvin`."""

import sys

from xlvin.agents.algorithm import XLVIN
from xlvin.errors import format_missing_extra

try:
    from rl_zoo3 import ALGOS
    from rl_zoo3.enjoy import enjoy
    from rl_zoo3.train import train
except ModuleNotFoundError as error:
    sys.exit(format_missing_extra("This command", str(error.name), "zoo"))

SCRIPTS = {"train": train, "enjoy": enjoy}

if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
    sys.exit("Usage: python -m xlvin.zoo {train,enjoy} [RL Baselines3 Zoo options]")
ALGOS["xlvin"] = XLVIN
SCRIPTS[sys.argv.pop(1)]()
