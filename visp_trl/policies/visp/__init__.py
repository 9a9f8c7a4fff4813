"""The paper's family: an image-text encoder before a text encoder-decoder."""
