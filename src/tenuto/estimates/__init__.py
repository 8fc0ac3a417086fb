"""The arithmetic of worst cases. Each runnable states its own, in `worst_case`."""
