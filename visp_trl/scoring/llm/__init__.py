"""A language model that rates completions by a rubric."""
