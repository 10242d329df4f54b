"""Targets: the record, a file for each family, and loading."""
