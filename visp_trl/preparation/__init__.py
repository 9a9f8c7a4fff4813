"""`visp prepare`: from tables and the public sources to training data with no leak."""
