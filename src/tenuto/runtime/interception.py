"""The seam at which tests put fakes in the place of real models."""

from collections.abc import Callable, Sequence
from typing import Any

Interceptor = Callable[[str, Callable[[], Sequence[Any]]], Sequence[Any]]
"""Takes a caller's name and a way to get its real models, and returns the models to use."""

interceptors: list[Interceptor] = []


def intercepted(caller: str, real: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    return interceptors[-1](caller, real) if interceptors else real()
