"""Every check that keeps held-out examples and their answers away from training.

- `answers`: a reference completion inside its own prompt.
- `image_copies` and `near_duplicates`: which images and rows count as the same.
- `between_splits`: near-duplicates that are in two splits of one table.
- `provenance` and `left_out`: what a saved model has learnt from, and leaving that out of its scores.
"""
