"""Readers of table files, folders and Hub data sets. Start at `reading.read_table`."""
