"""Scoring agents and workflows on files of cases."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenuto.evals.api import *  # noqa: F403
else:

    def __getattr__(name):
        """Load on first use, so that reading a file of cases stays quick."""
        if name.isidentifier() and name.islower() and find_spec(f"{__name__}.{name}"):
            return import_module(f"{__name__}.{name}")
        api = import_module(f"{__name__}.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
