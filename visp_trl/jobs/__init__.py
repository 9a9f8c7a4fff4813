"""Output folders and files that lock, compare their inputs, and can be taken up again."""
