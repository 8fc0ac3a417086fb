"""The support pipeline behind `tenuto demo`."""

from tenuto.demo.pipeline import SAMPLE_TICKET, TINY_MODEL, support_pipeline

__all__ = ["SAMPLE_TICKET", "TINY_MODEL", "support", "support_pipeline"]

support = support_pipeline(TINY_MODEL)
"""For other commands, as in `tenuto run tenuto.demo:support "Where is my card?"`."""
