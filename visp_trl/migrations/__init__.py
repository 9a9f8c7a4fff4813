"""What opens the files of earlier releases."""
