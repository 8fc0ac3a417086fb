"""Finds a context in which `tools=` functions give a run the tools of whoever began it."""

from contextvars import Context, copy_context

from tenuto.execution.nested import identity
from tenuto.execution.runnable import Runnable, reachable
from tenuto.journal.runs.records import RunRecord
from tenuto.values.traits import differing, digests_of


def own_tools(definition: Runnable) -> dict[str, str]:
    """Digests of what is listed here, and would not be for just anybody."""
    if not (mine := _listed(definition)):
        return {}
    anybodys = Context().run(_listed, definition)
    own = {*differing(mine, anybodys), *(mine.keys() - anybodys.keys())}
    own -= set(differing(mine, _listed(definition)) if own else ())  # It is new each time.
    return {name: mine[name] for name in sorted(own)}


def context_for(definition: Runnable, run: RunRecord) -> Context | None:
    """This one, or else an empty one. None if only its sender's context will do."""
    mine, wanted = own_tools(definition), run.options.get("tools")
    if wanted is None:
        return Context() if mine else copy_context()
    is_same = mine.keys() == wanted.keys() and not differing(wanted, mine)
    return copy_context() if is_same else None


def _listed(definition: Runnable) -> dict[str, str]:
    """The names that each function lists, and the texts and keys that each of those tools holds."""
    found = {}
    for owner in reachable(definition):
        if (listed := owner.listed_parts()) is None:
            continue
        found[owner.name] = digests_of(" ".join(sorted(listed)))
        for name, tool in listed.items():
            held = [part for part in identity.parts_of(tool) if part.is_firm is not None]
            for number, part in enumerate(held):
                found[f"{owner.name}/{name}/{part.path or number}"] = digests_of(str(part.value))
    return found
