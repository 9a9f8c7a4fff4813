"""Metrics, floors and the report."""
