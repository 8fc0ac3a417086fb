"""Reads for lists, pages and reports."""
