"""Reading definitions without running them: design checks, and a diagram."""

from tenuto.inspection.checks import Finding, check
from tenuto.inspection.diagram import mermaid

__all__ = ["Finding", "check", "mermaid"]
