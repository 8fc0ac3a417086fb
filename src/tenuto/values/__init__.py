"""Python values as JSON: a plain form to show, and an exact one to read back."""

from tenuto.values.codec import Codec, Saved
from tenuto.values.decoding import Unreadable
from tenuto.values.encoding import Unsavable
from tenuto.values.plain import (
    as_text,
    clean_text,
    explain,
    for_prompt,
    jsonable,
    materialized,
    with_sorted_sets,
)

__all__ = [
    "Codec",
    "Saved",
    "Unreadable",
    "Unsavable",
    "as_text",
    "clean_text",
    "explain",
    "for_prompt",
    "jsonable",
    "materialized",
    "with_sorted_sets",
]
