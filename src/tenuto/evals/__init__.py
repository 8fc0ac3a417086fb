"""Scoring agents and workflows on files of cases."""
