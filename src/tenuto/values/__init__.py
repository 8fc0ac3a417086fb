"""Python values as JSON: a plain form to show, and an exact one to read back."""

from tenuto.values.codec import Codec, Saved
from tenuto.values.decoding import Unreadable
from tenuto.values.encoding import Unsavable
from tenuto.values.plain import (
    as_text,
    clean_text,
    drained,
    explain,
    for_prompt,
    in_order,
    jsonable,
)

__all__ = [
    "Codec",
    "Saved",
    "Unreadable",
    "Unsavable",
    "as_text",
    "clean_text",
    "drained",
    "explain",
    "for_prompt",
    "in_order",
    "jsonable",
]
