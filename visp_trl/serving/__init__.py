"""The local web page of `visp serve`, on which a user tries a model and records preferences."""
