"""Puts back the keys that were masked in what a person was given to edit."""

import json
from typing import Any

from tenuto.errors import InputError
from tenuto.redaction import MASK, redact_keys


def unmasked(edited: Any, original: Any) -> Any:
    """`edited`, with the real value of each masked part of `original` that was left as shown.

    Raises `InputError` where a mask was moved or its text changed, since what it stands for could
    then only be guessed.
    """
    if MASK not in _json(edited):
        return edited
    if _json(edited) == _shown(original):
        return original
    if isinstance(edited, dict) and isinstance(original, dict):
        names = {name: _item(name, list(original), None) for name in edited}
        return {real: unmasked(edited[name], original.get(real)) for name, real in names.items()}
    if isinstance(edited, list) and isinstance(original, list):
        in_place = original if len(edited) == len(original) else [None] * len(edited)
        return [_item(item, original, old) for item, old in zip(edited, in_place, strict=True)]
    if isinstance(original, str) and MASK in original and redact_keys(original) == original:
        return edited  # The word was in the text itself, and hides nothing.
    raise InputError(
        f"{MASK} stands for a key, and would be sent as it is. Leave the value that holds it as it "
        "was shown, or write that value out in full."
    )


def _item(edited: Any, originals: list[Any], in_place: Any) -> Any:
    """An item may have moved, so it is looked for first by how it was shown."""
    text = _json(edited)
    alike = {_json(each): each for each in originals if MASK in text and _shown(each) == text}
    return alike.popitem()[1] if len(alike) == 1 else unmasked(edited, in_place)


def _shown(value: Any) -> str:
    return redact_keys(_json(value))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
