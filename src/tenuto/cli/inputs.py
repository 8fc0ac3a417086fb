"""A run's input, from an argument or standard input, in the form that its definition takes."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tenuto.cli.arguments import json_of, value_of
from tenuto.errors import InputError
from tenuto.messages import MAX_MESSAGE_BYTES, Attachment
from tenuto.nodes import kinds
from tenuto.runs.definition import Definition
from tenuto.values import Codec

_ATTACHMENTS = Codec[Attachment](Attachment)


def text_of(argument: str | None) -> str | None:
    """`-` reads standard input, and so does no argument when something is piped in."""
    if argument != "-" and (argument is not None or not sys.stdin or sys.stdin.isatty()):
        return argument
    data = sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1)
    if len(data) > MAX_MESSAGE_BYTES:
        raise InputError(f"The input is over the limit of {MAX_MESSAGE_BYTES:,} bytes.")
    try:
        return data.decode("utf-8-sig").rstrip("\r\n") or None
    except UnicodeDecodeError:
        raise InputError("The input is not UTF-8 text. Pass a file with --attach.") from None


def input_for(definition: Definition[Any], text: str | None, files: Sequence[str] = ()) -> Any:
    if text is not None and not text.strip():
        raise InputError("The input is empty.")
    value = None if text is None else _read_as(definition, text)
    if not files:
        return value
    if definition.input_codec is None:
        return [*([] if value is None else [value]), *map(_attachment, files)]
    fields = [file.partition("=") for file in files]
    if not (isinstance(value, dict | None) and all(path for _, _, path in fields)):
        raise InputError(
            f"{definition.name!r} takes typed input, so name the field: --attach FIELD=FILE."
        )
    return {**(value or {}), **{field: _attachment(path) for field, _, path in fields}}


def _read_as(definition: Definition[Any], text: str) -> Any:
    codec = definition.input_codec
    if codec is None:
        # Text such as "[urgent] help" or "1.10" must reach a prompt as it was typed.
        is_data = definition.kind == kinds.WORKFLOW and text.lstrip().startswith(("{", "["))
        with suppress(InputError):
            return json_of(text, "The input") if is_data else text
        return text
    with suppress(InputError):
        definition.accept(text)
        return text
    value = value_of(text, "The input")
    if isinstance(value, str) and (fields := codec.schema.get("properties")):
        raise InputError(f"{definition.name!r} takes a JSON object with: {', '.join(fields)}.")
    return value


def _attachment(path: str) -> Any:
    return _ATTACHMENTS.dump(Attachment.from_path(path))
