"""Prompts, replies and tool data, in the shapes that the GenAI conventions give them."""

from typing import Any

from tenuto.messages import Message, Prompt, Reply, Request, ToolCall, ToolResult
from tenuto.nodes import Node, kinds
from tenuto.values import Codec

_REPLIES = Codec[Reply](Reply)


def of(node: Node, request: Request | None) -> dict[str, Any]:
    content: dict[str, Any] = {}
    is_done = node.status == "completed"
    if request:
        content["gen_ai.system_instructions"] = [{"type": "text", "content": request.instructions}]
        content["gen_ai.input.messages"] = [_message(message) for message in request.messages]
        if is_done:
            reply = _REPLIES.load(node.result)
            content["gen_ai.output.messages"] = [{**_message(reply), "finish_reason": reply.finish}]
    elif node.kind in ("tool", "tool_call"):
        content["gen_ai.tool.call.arguments"] = node.given
        if is_done:
            result = node.result if node.kind == kinds.TOOL else node.result["content"]
            content["gen_ai.tool.call.result"] = result
    return content


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, Prompt):
        return {"role": "user", "parts": [{"type": "text", "content": message.text}]}
    if isinstance(message, ToolResult):
        result = {"type": "tool_call_response", "id": message.call_id, "response": message.content}
        return {"role": "tool", "parts": [result]}
    parts = [
        {"type": "tool_call", "id": part.id, "name": part.name, "arguments": part.arguments}
        if isinstance(part, ToolCall)
        else {"type": part.kind, "content": part.text}
        for part in message.parts
    ]
    return {"role": "assistant", "parts": parts}
