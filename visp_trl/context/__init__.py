"""Image context for prompts: the text in an image (OCR), its caption and its objects."""
