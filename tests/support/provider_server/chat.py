"""OpenAI's Chat Completions format, as OpenAI, Ollama and compatible servers speak it."""

from . import dialects
from .billing import Outcome, as_json
from .rules import (
    Event,
    add_text,
    call_name,
    data_uri,
    message_for,
    openai_allows_tools,
    openai_error,
    parsed_arguments,
    require,
)
from .script import Call, Heard, Result, Seen


def error(status: int, message: str, code: str | None) -> dict:
    """For Groq's `tool_use_failed`, `message` is what the model wrote."""
    body = openai_error(status, message, code)
    if code == "tool_use_failed":
        body["error"].update(message="The call is invalid.", failed_generation=message)
    return body


def read(path: str, body: dict) -> Seen:
    dialect = next((name for name in dialects.DIALECTS if path.startswith(f"/{name}/")), "")
    dialects.check(dialect, body)
    instructions, messages = Heard("user"), []
    for item in body["messages"]:
        role, calls = item["role"], item.get("tool_calls", [])
        require(item.get("content") is not None or calls, "A message needs content.")
        if role in ("system", "developer"):
            _read_content(item["content"], instructions)
        elif role == "tool":
            message, said = message_for("user", messages), Heard("tool")
            require(not message.text, "A tool message must follow the message with its call.")
            _read_content(item["content"], said)
            call_id, failed = item["tool_call_id"], said.text.startswith('{"error":')
            message.results.append(Result(call_id, call_name(call_id, messages), said.text, failed))
        else:
            message = message_for(role, messages)
            _read_content(item.get("content") or "", message)
            details = item.get("reasoning_details", [])
            message.signatures += [d["signature"] for d in details if "signature" in d]
            for call in calls:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                message.calls.append(Call(name, parsed_arguments(arguments), call["id"]))
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in body.get("tools", [])}
    require(schemas or "tool_choice" not in body, "tool_choice is only allowed with tools.")
    # Like Ollama and many others, a model that is not OpenAI's ignores the newer field.
    is_newer = body["model"].startswith("gpt-") or dialect in ("groq", "xai")
    newer_cap = body.get("max_completion_tokens") if is_newer else None
    return Seen(
        format="chat",
        model=body["model"],
        instructions=instructions.text,
        messages=messages,
        schemas=schemas,
        tools_allowed=openai_allows_tools(body.get("tool_choice"), schemas),
        native_schema=body.get("response_format", {}).get("json_schema", {}).get("schema"),
        stream=body.get("stream", False),
        max_tokens=newer_cap or body.get("max_tokens"),
        body=body,
        dialect=dialect,
    )


def _read_content(content, message: Heard) -> None:
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            add_text(message, part["text"])
        elif part["type"] == "document_url":
            message.files.append(data_uri(part["document_url"]))
        elif part["type"] != "thinking":
            uri = part["image_url"]["url"] if "image_url" in part else part["file"]["file_data"]
            message.files.append(data_uri(uri))


def write(outcome: Outcome) -> dict:
    message = {"role": "assistant", "content": outcome.text or None}
    dialects.add_reasoning(outcome, message)
    if outcome.citations:
        message["annotations"] = _annotations(outcome)
    if outcome.calls:
        message["tool_calls"] = _calls(outcome)
    choice = {"index": 0, "message": message, "finish_reason": _finish(outcome)}
    body = _envelope(outcome, "chat.completion", choices=[choice], usage=_usage(outcome))
    if outcome.say.edit:
        outcome.say.edit(body)
    return body


def stream(outcome: Outcome):
    if not outcome.say.edit:
        return _events(outcome)
    chunks = [event.data for event in _events(outcome)]
    outcome.say.edit(chunks)
    return map(Event, chunks)


def _events(outcome: Outcome):
    def chunk(finish: str | None = None, **delta) -> Event:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        data = _envelope(outcome, "chat.completion.chunk", choices=choices)
        return Event(data, is_text=isinstance(delta.get("content"), str))

    yield chunk(role="assistant")
    for fields in dialects.reasoning(outcome):
        yield chunk(**fields)
    for piece in outcome.pieces:
        yield chunk(content=piece)
    if outcome.citations:
        yield chunk(annotations=_annotations(outcome))
    for index, call in enumerate(_calls(outcome)):
        first, *rest = outcome.argument_pieces(call["function"]["arguments"])
        call["function"]["arguments"] = first
        yield chunk(tool_calls=[{"index": index, **call}])
        for piece in rest:
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    yield chunk(_finish(outcome))
    if usage := _usage(outcome):
        report = {"x_groq": {"usage": usage}} if outcome.dialect == "groq" else {"usage": usage}
        yield Event(_envelope(outcome, "chat.completion.chunk", choices=[], **report))
    yield Event("[DONE]")


def _envelope(outcome: Outcome, kind: str, **fields) -> dict:
    identity = {"id": f"chatcmpl-{outcome.id}", "created": 1_700_000_000, "model": outcome.model}
    return {"object": kind, **identity, **fields}


def _calls(outcome: Outcome) -> list[dict]:
    return [
        {"id": id, "type": "function", "function": {"name": name, "arguments": as_json(arguments)}}
        for name, arguments, id in outcome.calls
    ]


def _annotations(outcome: Outcome) -> list[dict]:
    span = {"start_index": 0, "end_index": len(outcome.text)}
    return [
        {"type": "url_citation", "url_citation": {"url": url, "title": title, **span}}
        for url, title in outcome.citations
    ]


def _finish(outcome: Outcome) -> str:
    if outcome.say.filtered:
        return "content_filter"
    return "length" if outcome.truncated else "tool_calls" if outcome.calls else "stop"


def _usage(outcome: Outcome) -> dict | None:
    if outcome.say.no_usage:
        return None
    usage = {
        "prompt_tokens": outcome.input_tokens,
        "completion_tokens": outcome.output_tokens,
        "total_tokens": outcome.input_tokens + outcome.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": outcome.cached_tokens,
            "cache_write_tokens": outcome.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
    }
    dialects.restate_usage(outcome, usage)
    return usage
