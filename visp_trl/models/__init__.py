"""What policies and reward models share: pretrained parts, pixels, the feature cache and tiny models."""
