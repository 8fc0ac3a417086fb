"""`lifecycle.abandon`, under the name by which the lease calls it."""

from tenuto.journal.runs.lifecycle import abandon as release

__all__ = ["release"]
