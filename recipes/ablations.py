"""Run the ablations of the paper's Table 3.

accelerate launch recipes/ablations.py --config paper --data PATH --output_dir DIR [--cases b f] [--seeds 1 2 3]
"""

import sys

from visp_trl.cli import main

if __name__ == "__main__":
    main(["ablations", *sys.argv[1:]])
