"""DIP, the sarcasm detector."""
