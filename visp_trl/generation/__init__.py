"""The rollout sampler and best-of-k selection."""
