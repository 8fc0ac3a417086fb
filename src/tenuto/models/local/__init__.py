"""`local:` models, which run inside this process through mistralrs."""

from tenuto.models.local.backend import LocalBackend

__all__ = ["LocalBackend"]
