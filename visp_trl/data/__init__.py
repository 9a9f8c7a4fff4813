"""Reading tables and images, splits, prompts and the demo set."""
