"""Examples and what they are made of: tables, images, splits, prompt templates, the task and the demo set."""
