"""The policy interface, its families, and what they share."""
