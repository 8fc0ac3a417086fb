"""Where the tests keep their databases."""

import os
import shutil
from functools import cache

_MEMORY = "/dev/shm"
_LEAST_FREE_BYTES = 2 * 10**9  # A container's is often only 64 MB.


@cache
def scratch_folder() -> str | None:
    """A folder in memory, where a commit does not wait for a disk, or None for the usual one.

    What a process has written there outlives its `kill -9` just the same.
    """
    is_roomy = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > _LEAST_FREE_BYTES
    return _MEMORY if is_roomy else None
