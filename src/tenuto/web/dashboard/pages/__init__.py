"""A module for each page, with what it reads and hands to its template."""
