"""Making another agent's history into one that any provider takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tenuto.agents.history import Entry, Place
from tenuto.messages import Message, Prompt, Reply, Text, ToolResult
from tenuto.values import as_text

_OPENING = Prompt(("[Earlier messages were left out.]",), is_from_loop=True)
_CLOSING = Prompt(("[The conversation is now with you. Go on with it.]",), is_from_loop=True)


def adapted(entries: Sequence[Entry], task: Place, *, has_tools: bool) -> list[Entry]:
    """These entries, beginning and ending on the user's side, which a filter may have undone.

    Args:
        task: The place of the run's prompt.
        has_tools: Some providers refuse a history with tool calls in a request without tools.
    """
    found = list(entries if has_tools else map(_without_calls, entries))
    if not found or isinstance(found[-1].messages[-1], Reply):
        found.append(Entry(found[-1].place if found else task, (_CLOSING,), id_mark="z"))
    if isinstance(found[0].messages[0], Reply):
        found.insert(0, Entry(found[0].place, (_OPENING,), id_mark="a"))
    return found


def _without_calls(entry: Entry) -> Entry:
    return replace(entry, messages=tuple(_as_text(entry.messages)))


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    """One for one, so that each keeps its id."""
    arguments: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ToolResult):
            call = f"{message.name}({arguments.get(message.call_id, '')})"
            verb = "failed" if message.is_error else "returned"
            text = f"[Not from the user: the tool {call} {verb}: {as_text(message.content)}]"
            yield Prompt((text,), is_from_loop=True)
        elif isinstance(message, Reply) and message.tool_calls:
            arguments = {call.id: call.arguments for call in message.tool_calls}
            yield Reply((Text(message.text.strip() or "One moment."),))
        else:
            yield message
