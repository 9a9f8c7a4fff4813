"""DIP, the sarcasm detector that the paper uses as its reward."""
