"""Multi-agent LLM systems under a hard budget, saved call by call."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

# The rest loads lazily, perhaps after a `chdir`, which must not lead to another database.
try:
    _start_folder = os.getcwd()  # noqa: PTH109 - pathlib is slow to import.
except OSError:  # It has been deleted, which matters only to a database that is to be in it.
    _start_folder = ""

if TYPE_CHECKING:
    from tenuto.api import *  # noqa: F403

    __version__: str
else:

    def __getattr__(name):
        """Load each part on first use, so that the command line starts at once."""
        if name == "__version__":
            return import_module("importlib.metadata").version("tenuto")
        if name.isidentifier() and name.islower() and find_spec(f"tenuto.{name}"):
            return import_module(f"tenuto.{name}")
        if name == "__all__" or name in import_module("tenuto.api").__all__:
            return getattr(import_module("tenuto.api"), name)
        raise AttributeError(f"module 'tenuto' has no attribute {name!r}")
