"""Workflows: the builder, their state and templates, and a file for each kind of step."""
