"""What `tenuto worker` serves. Django must be set up before its models are imported."""

import django

django.setup()

from .agents import assistant, digest, nightly  # noqa: E402

__all__ = ["assistant", "digest", "nightly"]
