"""Every check that keeps held-out examples and their answers away from training."""
