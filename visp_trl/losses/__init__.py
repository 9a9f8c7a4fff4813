"""Each equation as one pure tensor function."""
