"""Bedrock's Converse format, and the binary framing of all Bedrock's streams."""

import base64
import json
import struct
from urllib.parse import unquote
from zlib import crc32

from .billing import Outcome, as_json
from .rules import Event, add_text, any_but_output, as_object, call_name, message_for, require
from .script import Call, Heard, Result, Seen


def model_in(path: str) -> str:
    return unquote(path.split("/")[-2])


def read(path: str, body: dict) -> Seen:
    messages: list[Heard] = []
    for item in body["messages"]:
        message = message_for(item["role"], messages)
        for block in item["content"]:
            _read_block(block, message, messages)
    config = body.get("toolConfig", {})
    require(config or not any(m.calls for m in messages), "Tool blocks need a toolConfig.")
    specs = [tool["toolSpec"] for tool in config.get("tools", []) if "toolSpec" in tool]
    schemas = {spec["name"]: spec["inputSchema"]["json"] for spec in specs}
    forced = config.get("toolChoice", {}).get("tool")
    return Seen(
        format="converse",
        model=model_in(path),
        instructions="\n".join(block.get("text", "") for block in body.get("system", [])),
        messages=messages,
        schemas=schemas,
        tools_allowed=any_but_output([forced["name"]] if forced else schemas),
        native_schema=None,
        stream=path.endswith("-stream"),
        max_tokens=body.get("inferenceConfig", {}).get("maxTokens"),
        body=body,
    )


def _read_block(block: dict, message: Heard, messages: list[Heard]) -> None:
    match block:
        case {"text": text}:
            require(text.strip(), "A text block must not be blank.")
            add_text(message, text)
        case {"toolUse": call}:
            message.calls.append(Call(call["name"], call["input"], call["toolUseId"]))
        case {"toolResult": {"toolUseId": call_id, "content": content}}:
            text = "".join(part.get("text") or as_json(part["json"]) for part in content)
            message.results.append(Result(call_id, call_name(call_id, messages), text))
        case {"image": {"format": kind, "source": source}}:
            message.files.append((f"image/{kind}", base64.b64decode(source["bytes"])))
        case _:
            require("cachePoint" in block, f"Unknown content block {list(block)}")


def write(outcome: Outcome) -> dict:
    content = [{"text": outcome.text}] if outcome.text else []
    content += [
        {"toolUse": {"toolUseId": call.id, "name": call.name, "input": as_object(call.arguments)}}
        for call in outcome.calls
    ]
    stop = "max_tokens" if outcome.truncated else "tool_use" if outcome.calls else "end_turn"
    stop = "model_context_window_exceeded" if outcome.say.fills_window else stop
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": stop,
        "usage": {
            "inputTokens": outcome.fresh_tokens,
            "cacheReadInputTokens": outcome.cached_tokens,
            "cacheWriteInputTokens": outcome.cache_write_tokens,
            "outputTokens": outcome.output_tokens,
            "totalTokens": outcome.input_tokens + outcome.output_tokens,
        },
        "metrics": {"latencyMs": 1},
    }


def stream(outcome: Outcome):
    whole = write(outcome)
    yield Event({"role": "assistant"}, "messageStart")
    for index, block in enumerate(whole["output"]["message"]["content"]):
        at = {"contentBlockIndex": index}
        if call := block.get("toolUse"):
            arguments = as_json(call.pop("input"))
            yield Event({**at, "start": block}, "contentBlockStart")
            for piece in outcome.argument_pieces(arguments):
                yield Event({**at, "delta": {"toolUse": {"input": piece}}}, "contentBlockDelta")
        else:
            for piece in outcome.pieces:
                yield Event({**at, "delta": {"text": piece}}, "contentBlockDelta", True)
        yield Event(at, "contentBlockStop")
    yield Event({"stopReason": whole["stopReason"]}, "messageStop")
    yield Event({"usage": whole["usage"], "metrics": whole["metrics"]}, "metadata")


def frame(event: Event) -> bytes:
    """Two lengths and their checksum, the headers, the payload, and a checksum of it all."""
    fields = {":message-type": "event", ":event-type": event.name}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    payload = json.dumps(event.data).encode()
    lengths = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = lengths + struct.pack(">I", crc32(lengths)) + headers + payload
    return message + struct.pack(">I", crc32(message))


def error(status: int, message: str, code: str | None) -> dict:
    return {"message": message}
