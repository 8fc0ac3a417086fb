"""The definitions that a process can continue runs with."""

from collections.abc import Sequence
from typing import Any

from tenuto.errors import ConfigError
from tenuto.execution.runnable import reachable
from tenuto.runs.definition import Definition

Definitions = dict[tuple[str, str], Definition[Any]]
"""Agents and workflows, by kind and name."""


def catalog_of(named: Sequence[Definition[Any]]) -> Definitions:
    """These definitions and all that they may run. Refuses two of one kind and name."""
    found: Definitions = {}
    for definition in named:
        if found.setdefault((definition.kind, definition.name), definition) is not definition:
            raise ConfigError(
                f"Two different {definition.kind}s are named {definition.name!r}, so a saved run "
                "could belong to either. Rename one, or start its variable with '_'."
            )
    for part in reachable(*named):
        if isinstance(part, Definition):
            found.setdefault((part.kind, part.name), part)
    return found
