"""The DIP, SFT and PPO trainers."""
