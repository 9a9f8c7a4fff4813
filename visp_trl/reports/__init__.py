"""Reports on a model's completions: their figures, verdict, page and plots."""
