"""Google's Gemini format."""

import base64
import json

from .billing import Outcome
from .rules import Event, add_text, any_but_output, as_object, message_for, require
from .script import Call, Heard, Result, Seen

_STATUSES = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED", 503: "UNAVAILABLE"}


def _get(data: dict, name: str, default=None):
    """Gemini takes each field in camel case or snake case."""
    snake = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in name)
    return data.get(name, data.get(snake, default))


def read(path: str, body: dict) -> Seen:
    model, _, method = path.rpartition("/")[2].partition(":")
    messages: list[Heard] = []
    for item in body["contents"]:
        require(item["parts"], "contents.parts must not be empty.")
        message = message_for("assistant" if item["role"] == "model" else "user", messages)
        for part in item["parts"]:
            _read_part(part, message)
        require(message.signatures or not message.calls, "A call is missing a thought_signature.")
    schemas = {
        function["name"]: _get(function, "parametersJsonSchema")
        for tool in body.get("tools", [])
        for function in _get(tool, "functionDeclarations")
    }
    choice = _get(body.get("toolConfig", {}), "functionCallingConfig", {})
    callable_names = _get(choice, "allowedFunctionNames", schemas)
    config, system = body.get("generationConfig", {}), body.get("systemInstruction", {})
    return Seen(
        format="gemini",
        model=model,
        instructions="\n".join(part["text"] for part in system.get("parts", [])),
        messages=messages,
        schemas=schemas,
        tools_allowed=choice.get("mode") != "NONE" and any_but_output(callable_names),
        native_schema=config.get("responseJsonSchema"),
        stream=method.startswith("stream"),
        max_tokens=config.get("maxOutputTokens"),
        body=body,
    )


def _read_part(part: dict, message: Heard) -> None:
    if signature := _get(part, "thoughtSignature"):
        message.signatures.append(signature)
    if call := _get(part, "functionCall"):
        message.calls.append(Call(call["name"], call.get("args", {}), call.get("id")))
    elif result := _get(part, "functionResponse"):
        response = result["response"]
        value = next(iter(response.values())) if len(response) == 1 else None
        content = value if isinstance(value, str) else json.dumps(response, ensure_ascii=False)
        message.results.append(Result(result["id"], result["name"], content, "error" in response))
    elif blob := _get(part, "inlineData"):
        message.files.append((_get(blob, "mimeType"), base64.urlsafe_b64decode(blob["data"])))
    elif not part.get("thought"):
        require(part["text"], "A text part must not be empty.")
        add_text(message, part["text"])


def write(outcome: Outcome) -> dict:
    return _ending(outcome, _parts(outcome, [outcome.text] if outcome.text else []))


def stream(outcome: Outcome):
    for part in _parts(outcome, outcome.pieces):
        yield Event(_chunk(outcome, [part]), is_text="text" in part and "thought" not in part)
    yield Event(_ending(outcome, []))


def _parts(outcome: Outcome, pieces: list[str]) -> list[dict]:
    thoughts = [{"text": outcome.say.reasoning, "thought": True}] if outcome.say.reasoning else []
    texts = [{"text": piece} for piece in pieces]
    calls = [
        {"functionCall": {"name": call.name, "args": as_object(call.arguments), "id": call.id}}
        for call in outcome.calls
    ]
    if signed := calls or (thoughts and texts):
        signed[0]["thoughtSignature"] = outcome.signature
    return thoughts + texts + calls


def _chunk(outcome: Outcome, parts: list[dict], **fields) -> dict:
    candidate = {"content": {"role": "model", "parts": parts}, "index": 0, **fields}
    identity = {"modelVersion": outcome.model, "responseId": f"response-{outcome.id}"}
    return {"candidates": [candidate], **identity}


def _ending(outcome: Outcome, parts: list[dict]) -> dict:
    finish = "SAFETY" if outcome.say.filtered else "MAX_TOKENS" if outcome.truncated else "STOP"
    data = _chunk(outcome, parts, finishReason=finish)
    if sources := [{"web": {"uri": url, "title": title}} for url, title in outcome.citations]:
        segment = {"startIndex": 0, "endIndex": len(outcome.text.encode()), "text": outcome.text}
        support = {"segment": segment, "groundingChunkIndices": list(range(len(sources)))}
        grounding = {"groundingChunks": sources, "groundingSupports": [support]}
        data["candidates"][0]["groundingMetadata"] = grounding
    if not outcome.say.no_usage:
        data["usageMetadata"] = {
            "promptTokenCount": outcome.input_tokens,
            "cachedContentTokenCount": outcome.cached_tokens,
            "candidatesTokenCount": outcome.output_tokens - outcome.reasoning_tokens,
            "thoughtsTokenCount": outcome.reasoning_tokens,
            "totalTokenCount": outcome.input_tokens + outcome.output_tokens,
        }
    return data


def counted(tokens: int) -> dict:
    return {"totalTokens": tokens}


def error(status: int, message: str, code: str | None) -> dict:
    name = code or _STATUSES.get(status, "INTERNAL")
    return {"error": {"code": status, "message": message, "status": name}}
