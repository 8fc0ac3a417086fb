"""The `tenuto` command."""

from tenuto.cli.app import main

__all__ = ["main"]
