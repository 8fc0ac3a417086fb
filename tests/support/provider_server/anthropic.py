"""Anthropic's Messages format."""

import base64

from .billing import Outcome, as_json
from .rules import Event, add_text, any_but_output, as_object, call_name, message_for, require
from .script import Call, Heard, Result, Seen

_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(path: str, body: dict) -> Seen:
    require("max_tokens" in body or "count_tokens" in path, "max_tokens: Field required")
    if (budget := body.get("thinking", {}).get("budget_tokens")) is not None:
        require(budget >= 1024, "budget_tokens must be at least 1024")
        require(budget < body.get("max_tokens", 2**31), "max_tokens must be above budget_tokens")
    messages: list[Heard] = []
    for item in body["messages"]:
        require(item["content"], "messages: content must not be empty")
        message = message_for(item["role"], messages)
        for block in _blocks(item["content"]):
            _read_block(block, message, messages)
    schemas = {tool["name"]: tool["input_schema"] for tool in body.get("tools", [])}
    choice = body.get("tool_choice", {})
    callable_names = [choice["name"]] if "name" in choice else schemas
    return Seen(
        format="anthropic",
        model=body["model"],
        instructions=_text(body.get("system", "")),
        messages=messages,
        schemas=schemas,
        tools_allowed=choice.get("type") != "none" and any_but_output(callable_names),
        native_schema=body.get("output_config", {}).get("format", {}).get("schema"),
        stream=body.get("stream", False),
        max_tokens=body.get("max_tokens"),
        body=body,
    )


def _blocks(content) -> list[dict]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(content) -> str:
    return "\n".join(block["text"] for block in _blocks(content))


def _read_block(block: dict, message: Heard, messages: list[Heard]) -> None:
    match block["type"]:
        case "text":
            require(block["text"].strip(), "text content blocks must contain non-whitespace text")
            add_text(message, block["text"])
        case "thinking":
            require(block["signature"].startswith("c2lnbmVk"), "Invalid signature in thinking")
            message.signatures.append(block["signature"])
        case "tool_use":
            require(isinstance(block["input"], dict), "tool_use.input must be an object")
            message.calls.append(Call(block["name"], block["input"], block["id"]))
        case "tool_result":
            require(not message.text, "tool_result blocks must come first")
            call_id, failed = block["tool_use_id"], block.get("is_error", False)
            content = _text(block.get("content", ""))
            require(content or not failed, "content cannot be empty if is_error is true")
            message.results.append(Result(call_id, call_name(call_id, messages), content, failed))
        case "image" | "document":
            source = block["source"]
            decode = base64.b64decode if source["type"] == "base64" else str.encode
            message.files.append((source["media_type"], decode(source["data"])))
        case other:
            require(False, f"Unknown content block {other!r}")


def write(outcome: Outcome) -> dict:
    say, content = outcome.say, []
    if say.reasoning:
        thinking = {"thinking": say.reasoning, "signature": outcome.signature}
        content.append({"type": "thinking", **thinking})
    if outcome.text:
        content.append({"type": "text", "text": outcome.text, "citations": _citations(outcome)})
    content += [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": as_object(call.arguments)}
        for call in outcome.calls
    ]
    usage = {
        "input_tokens": outcome.fresh_tokens,
        "cache_read_input_tokens": outcome.cached_tokens,
        "cache_creation_input_tokens": outcome.cache_write_tokens,
        "output_tokens": outcome.output_tokens,
    }
    if say.no_usage:
        usage = dict.fromkeys(usage, 0)
    stop = "max_tokens" if outcome.truncated else "tool_use" if outcome.calls else "end_turn"
    stop = "model_context_window_exceeded" if say.fills_window else stop
    return {
        "id": f"msg_{outcome.id}",
        "type": "message",
        "role": "assistant",
        "model": outcome.model,
        "content": content,
        "stop_reason": "refusal" if say.filtered else stop,
        "stop_sequence": None,
        "usage": {**usage, "inference_geo": "us" if say.us_region else "global"},
    }


def _citations(outcome: Outcome) -> list[dict] | None:
    fixed = {"type": "web_search_result_location", "cited_text": "quoted", "encrypted_index": "x"}
    return [{**fixed, "url": url, "title": title} for url, title in outcome.citations] or None


def stream(outcome: Outcome):
    def event(name: str, is_text: bool = False, **data) -> Event:
        return Event({"type": name, **data}, name, is_text)

    whole = write(outcome)
    usage = whole["usage"]
    opening = {"content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
    yield event("message_start", message={**whole, **opening})
    for index, block in enumerate(whole["content"]):
        empty, deltas = _in_pieces(block, outcome)
        yield event("content_block_start", index=index, content_block={**block, **empty})
        for delta in deltas:
            yield event("content_block_delta", "text" in delta, index=index, delta=delta)
        yield event("content_block_stop", index=index)
    stop = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield event("message_delta", delta=stop, usage={"output_tokens": usage["output_tokens"]})
    yield event("message_stop")


def _in_pieces(block: dict, outcome: Outcome) -> tuple[dict, list[dict]]:
    if block["type"] == "thinking":
        return {"thinking": "", "signature": ""}, [
            {"type": "thinking_delta", "thinking": block["thinking"]},
            {"type": "signature_delta", "signature": block["signature"]},
        ]
    if block["type"] == "text":
        return {"text": "", "citations": None}, [
            *({"type": "citations_delta", "citation": c} for c in block["citations"] or []),
            *({"type": "text_delta", "text": piece} for piece in outcome.pieces),
        ]
    pieces = outcome.argument_pieces(as_json(block["input"]))
    return {"input": {}}, [{"type": "input_json_delta", "partial_json": each} for each in pieces]


def counted(tokens: int) -> dict:
    return {"input_tokens": tokens}


def error(status: int, message: str, code: str | None) -> dict:
    kind = code or _ERRORS.get(status, "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
