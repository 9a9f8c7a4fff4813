"""The trainers: SFT (sft.py), and the RL loop (rl.py) with its algorithms/, on what base.py shares."""
