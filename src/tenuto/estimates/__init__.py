"""The arithmetic of worst cases. Each runnable states its own, in `worst_case`."""

from tenuto.estimates.references import cost_of_code
from tenuto.estimates.worst_case import Cost, Estimator, WorstCase, costliest, total

__all__ = ["Cost", "Estimator", "WorstCase", "cost_of_code", "costliest", "total"]
