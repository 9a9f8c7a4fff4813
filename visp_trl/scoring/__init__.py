"""The interface of a reward, its loading, weighted sums and the built-in rewards."""
