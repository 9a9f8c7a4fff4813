"""Run one baseline of the paper's Table 2, and report on it.

accelerate launch recipes/baselines.py --config gpt2 --data PATH [--help]
"""

import sys

from visp_trl.cli import main

if __name__ == "__main__":
    main(["baselines", *sys.argv[1:]])
