"""Budgets, prices and token bounds, as arithmetic that does no I/O."""
