"""Compute once what the rows of a batch have in common, inside a stock model and under TRL's own trainers."""
