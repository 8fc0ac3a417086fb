"""What real providers demand of a request, and helpers for reading one."""

import base64
import json
import re
from typing import Any, NamedTuple

from .script import OUTPUT_TOOL, BadRequest, Heard, Seen

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")


class Event(NamedTuple):
    """One server-sent event."""

    data: Any
    name: str | None = None
    is_text: bool = False


def require(condition: object, message: str) -> None:
    if not condition:
        raise BadRequest(message)


def check_history(seen: Seen) -> None:
    require(seen.messages, "At least one message is required.")
    require(seen.messages[0].role == "user", "The first message must be the user's.")
    require(seen.messages[-1].role == "user", "The last message must be the user's.")
    used: set[str] = set()
    unanswered: set[str] = set()
    for message in seen.messages:
        for result in message.results:
            require(result.call_id in unanswered, f"The result {result.call_id!r} has no call.")
            unanswered.remove(result.call_id)
        require(not unanswered, f"The tool calls {sorted(unanswered)} have no result.")
        for call in message.calls:
            require(_ID.fullmatch(call.id or ""), f"Invalid tool call id {call.id!r}.")
            require(_NAME.fullmatch(call.name), f"Invalid tool name {call.name!r}.")
            require(call.id not in used, f"Duplicate tool call id {call.id!r}.")
            used.add(call.id)
            unanswered.add(call.id)


def message_for(role: str, messages: list[Heard]) -> Heard:
    """Consecutive items from one side make one message."""
    if not messages or messages[-1].role != role:
        messages.append(Heard(role))
    return messages[-1]


def add_text(message: Heard, text: str) -> None:
    message.text += f"\n{text}" if message.text and message.role == "user" else text


def call_name(call_id: str, messages: list[Heard]) -> str:
    calls = (call for message in reversed(messages) for call in message.calls)
    return next((call.name for call in calls if call.id == call_id), "")


def data_uri(uri: str) -> tuple[str, bytes]:
    header, _, data = uri.partition(";base64,")
    return header.removeprefix("data:"), base64.b64decode(data)


def parsed_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError:
        arguments = None
    require(isinstance(arguments, dict), "Tool call arguments must be a JSON object.")
    return arguments


def as_object(arguments: Any) -> Any:
    """For the formats that carry arguments as data, which cannot express broken JSON."""
    return (json.loads(arguments or "{}") if isinstance(arguments, str) else arguments) or {}


def any_but_output(names) -> bool:
    return any(name != OUTPUT_TOOL for name in names)


def openai_allows_tools(choice: Any, names) -> bool:
    if isinstance(choice, dict):
        listed = choice.get("allowed_tools", choice).get("tools", [choice])
        names = [tool.get("function", tool)["name"] for tool in listed]
    return choice != "none" and any_but_output(names)


def openai_error(status: int, message: str, code: str | None) -> dict[str, Any]:
    kind = code or ("server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
