"""Rewrites a Chat Completions reply in its standard form, before an SDK validates it.

Many servers speak this format, each a little differently. Only the fields that Tenuto needs are
passed on, so no other can cause a reply that was paid for to be rejected.
"""

import json
from collections.abc import Callable
from typing import Any

from tenuto.models.hosted.billing import Bill
from tenuto.models.hosted.streamed_calls import Call, StreamedCalls

Json = dict[str, Any]

_FINISHES = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "content_filter": "content_filter",
}
_BREAKDOWNS = {"error", "abort", "insufficient_system_resource"}
_FAILED_GENERATIONS = {"tool_use_failed", "json_validate_failed", "output_parse_failed"}
_GROWING = ("text", "summary")
_TEXTS = ("content", "refusal", "reasoning", "reasoning_content")


class CompletionReader:
    """Reads one reply, whole or chunk by chunk.

    Args:
        bill: Gets the usage reports, which the SDK does not.
        max_tokens: The request's output cap.
    """

    def __init__(self, bill: Bill, max_tokens: int | None) -> None:
        self.reasoning_details: list[Json] = []
        """Signed or encrypted reasoning, which the server wants back as it is."""
        self.is_garbled = False
        """The model tried to call a tool, and wrote something that is no call."""
        self.breakdown: str | None = None
        """What the server stopped with, if it failed partway."""
        self._bill, self._max_tokens = bill, max_tokens
        self.has_output = False
        """Whether a stream has carried any text, reasoning or call."""
        self._has_choice = self._is_finished = self._has_deltas = False
        self._events = 0
        self._calls = StreamedCalls()
        self._streamed: dict[str, list[str]] = {name: [] for name in _TEXTS}

    @property
    def is_streaming(self) -> bool:
        """Whether the reply has turned out to be a Chat Completions stream."""
        return self._events > 0

    def forward_answer(self, on_piece: Callable[[str], None]) -> None:
        """Pass on the output tool's arguments as they come. The SDK gets them only at the end."""
        self._calls.on_answer = on_piece

    def whole(self, data: Json) -> Json:
        """The standard form of a whole reply."""
        self._bill.read(data.get("usage"))
        if not (choice := self._choice(data, "message")):
            return data
        message = self._message(_object(choice.get("message")), streamed=False)
        text = message["content"] or ""
        if text.lstrip().startswith("<think>") and "</think>" not in text:
            message["content"] = f"{text}</think>"  # Left open, it would read as the answer.
        finish = self._finish(choice.get("finish_reason"))
        return _envelope(data, "chat.completion", message=message, finish_reason=finish)

    def chunk(self, data: Json) -> Json:
        """The standard form of one event of a stream, less its tool calls, which come last."""
        self._events += 1
        choice = self._choice(data, "delta")
        delta = self._delta(choice) if choice else {}
        self._bill.read(data.get("usage") or _object(data.get("x_groq")).get("usage"))
        if not choice:
            return data if data.get("error") else _envelope(data, "chat.completion.chunk")
        self._has_choice = True
        finish = self._finish(reason) if (reason := choice.get("finish_reason")) else None
        return _envelope(data, "chat.completion.chunk", delta=delta, finish_reason=finish)

    def last_chunk(self, *, is_closed: bool) -> Json | None:
        """What ends a stream: its calls, and a finish reason if it was closed without one."""
        if self.has_output and self._bill.usage and not self._bill.usage.output_tokens:
            self._bill.outdate()
        delta = {"tool_calls": calls} if (calls := self._calls.take()) else {}
        # With no usage either, a last call that has only a name was more likely cut than finished.
        is_cut = calls and not (calls[-1]["function"]["arguments"] or self._bill.is_reported)
        lacks_finish = is_closed and self._has_choice and not (self._is_finished or is_cut)
        if not (delta or lacks_finish):
            return None
        finish = self._finish(None) if lacks_finish else None
        return _envelope({}, "chat.completion.chunk", delta=delta, finish_reason=finish)

    def _delta(self, choice: Json) -> Json:
        given = _object(choice.get("delta"))
        if _says_something(given):
            self._has_deltas = True
        elif message := _object(choice.get("message")):
            given = self._news_in(message, is_last=bool(choice.get("finish_reason")))
        if _says_something(given):
            self.has_output = True
            self._bill.outdate()
        delta = self._message(given, streamed=True)
        for name, pieces in self._streamed.items():
            if delta.get(name):
                pieces.append(delta[name])
        return delta

    def _news_in(self, message: Json, *, is_last: bool) -> Json:
        """What an event's `message` adds. It may restate the reply so far, or be a piece of it."""
        news = dict(message)
        for name, pieces in self._streamed.items():
            before, text = "".join(pieces), _text(message.get(name))
            restates = text.startswith(before) and (is_last or text != before)
            if before and (restates or self._has_deltas):
                news[name] = text[len(before) :] if restates else ""
        if self._has_deltas:
            if self.reasoning_details:
                news.pop("reasoning_details", None)
            if calls := _objects(news.pop("tool_calls", None)):
                self.has_output, self._calls = True, StreamedCalls()
                for index, call in enumerate(calls):
                    self._calls.add(_call({**call, "index": index}))
        return news

    def _choice(self, data: Json, key: str) -> Json | None:
        if not data.get("error"):
            choice = next(iter(_objects(data.get("choices"))), None)
            if choice and choice.get("error"):
                self.breakdown = "an error"
            return choice
        if not is_failed_generation(data):
            self.breakdown = "an error"
            return None
        message = _failed_generation(data["error"])
        self.is_garbled = not message
        return {key: message, "finish_reason": "stop"}

    def _finish(self, reason: Any) -> str:
        self._is_finished = True
        if not (reason := _text(reason).lower()):
            usage, cap = self._bill.usage, self._max_tokens
            return "length" if usage and cap and usage.output_tokens >= cap else "stop"
        if reason in _BREAKDOWNS:
            self.breakdown = reason
        self.is_garbled |= "malformed_function_call" in reason
        return _FINISHES.get(reason, "stop")

    def _message(self, given: Json, *, streamed: bool) -> Json:
        content = given.get("content")
        message: Json = {"role": "assistant", "content": _text(content) or None}
        for name in ("refusal", "reasoning", "reasoning_content"):
            if text := _text(given.get(name)):
                message[name] = text
        if thought := "".join(_text(part.get("thinking")) for part in _objects(content)):
            message["reasoning_content"] = thought
        for detail in _objects(given.get("reasoning_details")):
            self._add_detail(detail, streamed)
        if notes := [n for note in _objects(given.get("annotations")) if (n := _citation(note))]:
            message["annotations"] = notes
        for call in map(_call, _objects(given.get("tool_calls"))):
            if streamed:
                call.event = self._events
                self._calls.add(call)
            else:
                message.setdefault("tool_calls", []).append(call.as_json())
        return message

    def _add_detail(self, detail: Json, streamed: bool) -> None:
        """A stream sends a block's text in pieces, and then its signature."""
        last = self.reasoning_details[-1] if streamed and self.reasoning_details else None
        is_same = last and all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not (last and is_same) or "data" in detail or last.get("signature"):
            self.reasoning_details.append(detail)
            return
        for key, value in detail.items():
            if value:
                last[key] = _text(last.get(key)) + _text(value) if key in _GROWING else value


def is_failed_generation(data: Json) -> bool:
    """Whether an error carries the model's output, which the server found invalid, as on Groq."""
    return _text(_object(data.get("error")).get("code")) in _FAILED_GENERATIONS


def _failed_generation(error: Json) -> Json:
    """What the model wrote, as a message. The agent's own validation tells it what was wrong."""
    written = _text(error.get("failed_generation"))
    try:
        call = _object(json.loads(written))
    except (ValueError, RecursionError):
        call = {}
    if error["code"] == "tool_use_failed" and _text(call.get("name")) and "arguments" in call:
        return {"tool_calls": [{"index": "failed", "function": call}]}
    is_answer = error["code"] == "json_validate_failed" or "did not call" in str(error)
    return {"content": written} if is_answer and written else {}


def _envelope(data: Json, kind: str, **choice: Any) -> Json:
    names = ("id", "model", "provider", "service_tier")
    return {
        **{name: _text(data.get(name)) for name in names},
        "object": kind,
        "created": 0,
        "choices": [{"index": 0, **choice}] if choice else [],
    }


def _citation(note: Json) -> Json | None:
    cited = _object(note.get("url_citation"))
    if not (url := _text(cited.get("url"))):
        return None
    span = {k: cited[k] if type(cited.get(k)) is int else 0 for k in ("start_index", "end_index")}
    fields = {
        "url": url,
        "title": _text(cited.get("title")),
        "content": _text(cited.get("content")),
    }
    return {"type": "url_citation", "url_citation": {**fields, **span}}


def _call(given: Json) -> Call:
    function = _object(given.get("function"))
    name, arguments = _text(function.get("name")), function.get("arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    index, call_id = str(given.get("index")), _text(given.get("id"))
    return Call(index, call_id, name, [arguments], given.get("extra_content"))


def _says_something(message: Json) -> bool:
    return any(map(message.get, (*_TEXTS, "tool_calls")))


def _text(value: Any) -> str:
    """A string, or the text in a list of content parts."""
    if isinstance(value, list):
        return "".join(_text(p.get("text") if isinstance(p, dict) else p) for p in value)
    return value if isinstance(value, str) else ""


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
