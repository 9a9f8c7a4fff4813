"""The policy, its image-text encoders, and the DIP detector."""
