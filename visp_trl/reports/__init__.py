"""Reports on a model's completions: their figures, verdict and page; and sheets for human raters."""
