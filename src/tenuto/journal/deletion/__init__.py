"""Deleting runs and shared budgets, and then the content that only they used."""
