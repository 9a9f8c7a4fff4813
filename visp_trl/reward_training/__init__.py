"""`visp train-reward`: learn a reward model from pairs or ratings."""
