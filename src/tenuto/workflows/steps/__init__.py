"""A file for each kind of step."""
