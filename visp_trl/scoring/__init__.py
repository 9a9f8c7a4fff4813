"""The reward contract, loading, weighted mixes and the built-in rewards."""
