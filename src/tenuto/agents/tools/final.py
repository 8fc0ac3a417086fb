"""A tool whose result is the agent's answer."""

from contextlib import suppress
from typing import Any

from tenuto.values import Codec, Saved, Unsavable, jsonable, materialized


def as_answer(result: Any) -> Saved:
    """A result as a model would see it, and with its types if those can be saved."""
    if isinstance(result, Saved):
        return result
    result = materialized(result)
    with suppress(Unsavable):
        return Saved(jsonable(result), Codec.around(result).store(result, "A result").exact)
    return Saved(jsonable(result))
