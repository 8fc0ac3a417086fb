"""Finds a context in which `tools=` functions give a run the tools of whoever began it."""

from contextvars import Context, copy_context

from tenuto.journal.runs import RunRecord
from tenuto.runtime import identity
from tenuto.runtime.runnable import Runnable, reachable


def own_tools(definition: Runnable) -> str | None:
    """A digest of the tools that are listed here, unless anybody would be given the same."""
    mine = _listed(definition)
    return mine if mine and _differ(mine, Context().run(_listed, definition)) else None


def context_for(definition: Runnable, run: RunRecord) -> Context | None:
    """This one, or else an empty one. None if only its sender's context will do."""
    mine, wanted = own_tools(definition), run.options.get("tools")
    if wanted is None:
        return Context() if mine else copy_context()
    return copy_context() if mine and not _differ(mine, wanted) else None


def _listed(definition: Runnable) -> str:
    lists = tuple(filter(None, (each.listed_parts() for each in reachable(definition))))
    return identity.traits_of(lists).digests[identity.DEFINITION] if lists else ""


def _differ(mine: str, theirs: str) -> bool:
    return set(mine.split()).isdisjoint(theirs.split())
