"""Budgets, the holds on them, and totals of spending."""
