"""Train the DIP sarcasm detector alone.

accelerate launch recipes/train_dip.py --reward_data PATH [--reward_images DIR] --output_dir DIR
"""

import sys

from visp_trl.cli import main

if __name__ == "__main__":
    main(["train-dip", *sys.argv[1:]])
