"""Text read from an image: OCR, captions and objects."""
