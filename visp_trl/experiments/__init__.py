"""The paper's baselines and ablations."""
