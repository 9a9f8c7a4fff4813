"""What policies, the detector and rewards share: pretrained parts, pixels, the feature cache and tiny models."""
