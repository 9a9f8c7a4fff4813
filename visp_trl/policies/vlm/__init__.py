"""Transformers' image-text-to-text models as policies."""
