"""The page of `visp serve`."""
