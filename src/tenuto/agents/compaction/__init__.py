"""Keeping an agent's history within its model's context window, without losing any of it."""
