"""Waits, put into words for the person who must answer them."""

import shlex
from datetime import datetime
from typing import Any

from rich.text import Text

from tenuto.cli.console import styled
from tenuto.cli.text import one_line, plain_json
from tenuto.runs.views import Wait


def describe(wait: Wait) -> str:
    """A tool's arguments are given whole, since they are what a person approves."""
    lines = [f"Waiting: {wait.reason}"]
    if wait.arguments is not None:
        lines.append(f"  {wait.name} {plain_json(wait.arguments)}")
    if wait.kind in ("human", "event") and wait.schema:
        lines.append(f"  Takes {_shape(wait.schema)}")
    if wait.refusal:
        lines.append(f"  The last answer was refused: {wait.refusal}")
    if wait.deadline:
        lines.append(f"  Until {local_time(wait.deadline)}")
    return "\n".join(lines)


def in_full(wait: Wait, address: str | None = None) -> list[Text]:
    commands = _how_to_answer(wait, address or shlex.quote(wait.run_id))
    return [styled(describe(wait), "yellow"), *(styled(f"  {each}") for each in commands)]


def _how_to_answer(wait: Wait, address: str) -> list[str]:
    named = f"{address} --wait {wait.id}"
    return {
        "approval": [f"tenuto approve {named}", f"tenuto deny {named} --reason TEXT"],
        "outcome": [f"tenuto rerun {named}", f"tenuto supply {named} RESULT"],
        "human": [f"tenuto resume {named} ANSWER"],
        "event": [f"tenuto send {address} {shlex.quote(wait.event or '')} PAYLOAD"],
        "sleep": [f"After that: tenuto retry {address}"],
    }[wait.kind]


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def _shape(schema: dict[str, Any]) -> str:
    if fields := schema.get("properties"):
        needed = schema.get("required", ())
        named = (f'"{k}"{"" if k in needed else "?"}: {_shape(v)}' for k, v in fields.items())
        return f"{{{', '.join(named)}}}"
    if "enum" in schema:
        return " | ".join(map(plain_json, schema["enum"]))
    if "anyOf" in schema:
        return " | ".join(map(_shape, schema["anyOf"]))
    return one_line(schema.get("type") or schema.get("$ref", "any").rpartition("/")[2])
