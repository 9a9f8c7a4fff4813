"""Generate completions from a policy, rank them with a reward, and filter out the toxic ones."""
