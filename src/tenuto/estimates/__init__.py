"""The arithmetic of worst cases. Each runnable states its own, in `worst_case`."""

from tenuto.estimates.references import cost_of_code, cost_of_priced_tools
from tenuto.estimates.worst_case import Cost, Estimator, WorstCase, costliest, total

__all__ = [
    "Cost",
    "Estimator",
    "WorstCase",
    "cost_of_code",
    "cost_of_priced_tools",
    "costliest",
    "total",
]
