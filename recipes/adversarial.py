"""Train a finished run's detector and its policy against each other, in rounds.

accelerate launch recipes/adversarial.py --start runs/cpu [--rounds 2] [--posts 1000] [--ppo_max_steps N]
"""

import sys

from visp_trl.cli import main

if __name__ == "__main__":
    main(["adversarial", *sys.argv[1:]])
