"""Remembers work done on messages and tools, which are immutable but not hashable."""

import weakref
from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def per_object(compute: Callable[[K], V]) -> Callable[[K], V]:
    """Cache by identity for as long as the argument lives. The result must not refer to it."""
    results: dict[int, tuple[V, weakref.ref[K]]] = {}

    def cached(argument: K) -> V:
        key = id(argument)
        if (entry := results.get(key)) is None:
            forget = weakref.ref(argument, lambda _: results.pop(key, None))
            entry = results[key] = compute(argument), forget
        return entry[0]

    return cached
