"""OpenAI's Responses format."""

from itertools import count, pairwise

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

error = openai_error


def read(path: str, body: dict) -> Seen:
    require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens must be at least 16.")
    instructions, messages = Heard("user", body.get("instructions") or ""), []
    for item, following in pairwise([*body["input"], {"role": "user"}]):
        match item.get("type", "message"):
            case "message" if item["role"] in ("system", "developer"):
                _read_content(item["content"], instructions)
            case "message":
                _read_content(item["content"], message_for(item["role"], messages))
            case "reasoning":
                require(item["id"].startswith("rs_"), f"Invalid reasoning id {item['id']!r}.")
                require("id" in following, "A reasoning item lacks its required following item.")
                message_for("assistant", messages).signatures.append(item["encrypted_content"])
            case "function_call":
                call = Call(item["name"], parsed_arguments(item["arguments"]), item["call_id"])
                message_for("assistant", messages).calls.append(call)
            case "function_call_output":
                said, call_id = Heard("tool"), item["call_id"]
                _read_content(item["output"], said)
                name, failed = call_name(call_id, messages), said.text.startswith('{"error":')
                result = Result(call_id, name, said.text, failed)
                message_for("user", messages).results.append(result)
            case other:
                require(False, f"Unknown input item {other!r}.")
    schemas = {tool["name"]: tool["parameters"] for tool in body.get("tools", [])}
    return Seen(
        format="responses",
        model=body["model"],
        instructions=instructions.text,
        messages=messages,
        schemas=schemas,
        tools_allowed=openai_allows_tools(body.get("tool_choice"), schemas),
        native_schema=body.get("text", {}).get("format", {}).get("schema"),
        stream=body.get("stream", False),
        max_tokens=body.get("max_output_tokens"),
        body=body,
    )


def _read_content(content, message: Heard) -> None:
    for part in [{"text": content}] if isinstance(content, str) else content:
        if "text" in part:
            add_text(message, part["text"])
        else:
            message.files.append(data_uri(part.get("image_url") or part["file_data"]))


def write(outcome: Outcome) -> dict:
    say = outcome.say
    stopped = "content_filter" if say.filtered else outcome.truncated and "max_output_tokens"
    usage = {
        "input_tokens": outcome.input_tokens,
        "output_tokens": outcome.output_tokens,
        "total_tokens": outcome.input_tokens + outcome.output_tokens,
        "input_tokens_details": {
            "cached_tokens": outcome.cached_tokens,
            "cache_write_tokens": outcome.cache_write_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
    }
    return {
        "id": f"resp_{outcome.id}",
        "object": "response",
        "created_at": 1_700_000_000,
        "model": outcome.model,
        "status": "incomplete" if stopped else "completed",
        "incomplete_details": {"reason": stopped} if stopped else None,
        "output": list(_items(outcome)),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": None if say.no_usage else usage,
    }


def _items(outcome: Outcome):
    if outcome.say.reasoning:
        yield {
            "type": "reasoning",
            "id": f"rs_{outcome.id}",
            "summary": [{"type": "summary_text", "text": outcome.say.reasoning}],
            "encrypted_content": outcome.signature,
        }
    if outcome.text:
        span = {"type": "url_citation", "start_index": 0, "end_index": len(outcome.text)}
        notes = [{**span, "url": url, "title": title} for url, title in outcome.citations]
        yield {
            "type": "message",
            "id": f"msg_{outcome.id}",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": outcome.text, "annotations": notes}],
        }
    for n, call in enumerate(outcome.calls):
        yield {
            "type": "function_call",
            "id": f"fc_{outcome.id}_{n}",
            "call_id": call.id,
            "name": call.name,
            "arguments": as_json(call.arguments),
            "status": "completed",
        }


def stream(outcome: Outcome):
    numbers = count()

    def event(name: str, **data) -> Event:
        kind = f"response.{name}"
        data = {"type": kind, "sequence_number": next(numbers), **data}
        return Event(data, kind, name == "output_text.delta")

    whole = write(outcome)
    opening = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield event("created", response={**whole, **opening})
    for index, item in enumerate(whole["output"]):
        empty, steps = _in_pieces(item, outcome)
        yield event("output_item.added", output_index=index, item={**item, **empty})
        for name, data in steps:
            yield event(name, output_index=index, item_id=item["id"], **data)
        yield event("output_item.done", output_index=index, item=item)
    yield event(whole["status"], response=whole)


def failed(error: dict) -> list[Event]:
    """A stream that opens, and then reports an error in place of any output."""
    response = {"id": "resp_0", "object": "response", "created_at": 1_700_000_000, "output": []}
    steps = {
        "response.created": {"response": {**response, "model": "", "status": "in_progress"}},
        "error": error,
        "response.failed": {"response": {**response, "status": "failed", **error}},
    }
    return [Event({"type": kind, **data}, kind) for kind, data in steps.items()]


def _in_pieces(item: dict, outcome: Outcome) -> tuple[dict, list[tuple[str, dict]]]:
    if item["type"] == "function_call":
        pieces = outcome.argument_pieces(item["arguments"])
        return {"arguments": ""}, [("function_call_arguments.delta", {"delta": p}) for p in pieces]
    if item["type"] == "reasoning":
        at, part = {"summary_index": 0}, item["summary"][0]
        return {"summary": [], "encrypted_content": None}, [
            ("reasoning_summary_part.added", {**at, "part": {**part, "text": ""}}),
            ("reasoning_summary_text.delta", {**at, "delta": part["text"]}),
        ]
    at, part = {"content_index": 0, "logprobs": []}, item["content"][0]
    return {"content": []}, [
        ("content_part.added", {**at, "part": {**part, "text": "", "annotations": []}}),
        *(("output_text.delta", {**at, "delta": piece}) for piece in outcome.pieces),
        *(
            ("output_text.annotation.added", {**at, "annotation_index": n, "annotation": note})
            for n, note in enumerate(part["annotations"])
        ),
        ("output_text.done", {**at, "text": part["text"]}),
        ("content_part.done", {**at, "part": part}),
    ]


def counted(tokens: int) -> dict:
    return {"object": "response.input_tokens", "input_tokens": tokens}
