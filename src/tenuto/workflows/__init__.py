"""Workflows: the builder, their state and templates, and a file for each kind of step."""

from tenuto.workflows import forecast as forecast  # Registers the steps with estimate().
