"""Python values as JSON: a plain form to show, and an exact one to read back."""

from tenuto.values.classes import is_record, type_text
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
    "is_record",
    "jsonable",
    "materialized",
    "type_text",
    "with_sorted_sets",
]
