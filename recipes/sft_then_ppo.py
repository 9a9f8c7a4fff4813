"""The main job: train the DIP reward, fine-tune the policy, then improve it with PPO.

accelerate launch recipes/sft_then_ppo.py [--config PRESET|FILE] [--data PATH] [--help]
"""

import sys

from visp_trl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
