"""The paper's experiments: baselines, ablations and adversarial rounds."""
