"""Whether this process has what a run's first caller gave it: deps, a model and tools."""

from contextvars import Context, copy_context

from tenuto.execution import Host, Runnable, reachable
from tenuto.execution.nested import identity
from tenuto.journal.runs import RunRecord
from tenuto.values.traits import differing, digests_of


def own_tools(definition: Runnable) -> dict[str, str]:
    """Digests of the tools that `tools=` functions list only in this caller's context."""
    if not (mine := _listed(definition)):
        return {}
    anybodys = Context().run(_listed, definition)
    own = {*differing(mine, anybodys), *(mine.keys() - anybodys.keys())}
    own -= set(differing(mine, _listed(definition)) if own else ())  # It is new each time.
    return {name: mine[name] for name in sorted(own)}


def context_for(definition: Runnable, run: RunRecord) -> Context | None:
    """The context variables under which the run gets its first caller's tools.

    That is the current context or an empty one. None if only the caller's own will do.
    """
    mine, wanted = own_tools(definition), run.options.get("tools")
    if wanted is None:
        return Context() if mine else copy_context()
    is_same = mine.keys() == wanted.keys() and not differing(wanted, mine)
    return copy_context() if is_same else None


def _listed(definition: Runnable) -> dict[str, str]:
    """The names that each function lists, and the texts and keys that each of those tools holds."""
    found = {}
    for owner in reachable(definition):
        if (listed := owner.listed_traits()) is None:
            continue
        found[owner.name] = digests_of(" ".join(sorted(listed)))
        for name, tool in listed.items():
            held = [part for part in identity.parts_of(tool) if part.is_firm is not None]
            for number, part in enumerate(held):
                found[f"{owner.name}/{name}/{part.path or number}"] = digests_of(str(part.value))
    return found


def lacks_objects(host: Host, run: RunRecord) -> bool:
    """Whether the run was begun with deps, a `Model` or tools that this host cannot supply."""
    if "tools" in run.options and context_for(host.definition, run) is None:
        return True
    return lacks_arguments(host, run)


def lacks_arguments(host: Host, run: RunRecord) -> bool:
    """`lacks_objects`, for just the deps and the `Model`, which a caller could pass again."""
    if run.options.get("needs_model") and host.model is None:
        return True
    given = host.deps is not None or host.definition.rebuilds_deps
    return run.options.get("needs_deps", False) and not given
