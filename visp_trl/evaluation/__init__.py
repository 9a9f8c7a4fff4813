"""Metrics of completions, their statistics, and trivial baselines."""
