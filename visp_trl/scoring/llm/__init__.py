"""A language model that rates comments by a rubric."""
