"""OpenTelemetry spans for the nodes that a walk executes, by the GenAI conventions."""

import contextlib
import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from tenuto.journal.runs import RunRecord
from tenuto.messages import REPLIES, Message, Prompt, Request, ToolCall, ToolResult
from tenuto.models.providers import split_name
from tenuto.models.providers.compatible import COMPATIBLE
from tenuto.nodes import Node, Tree, kinds, paths
from tenuto.pricing import to_usd
from tenuto.settings import settings

_OPERATIONS = {
    kinds.AGENT: ("invoke_agent", "gen_ai.agent.name"),
    kinds.WORKFLOW: ("invoke_workflow", "gen_ai.workflow.name"),
    **dict.fromkeys(kinds.TOOLS, ("execute_tool", "gen_ai.tool.name")),
}
_PROVIDERS = {
    COMPATIBLE.prefix: "openai",  # The conventions name the API that the client speaks.
    "openai-chat": "openai",
    "google": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
"""OpenTelemetry's well-known names, where they differ from a model's prefix."""


def _is_on() -> bool:
    """Off until the application sets a provider, for which it must have imported the API."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    )


def traceparent() -> str | None:
    """The current span, in the form that lets another process continue its trace."""
    if not _is_on():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def span(
    run: RunRecord, tree: Tree, node: Node, request: Request | None = None
) -> AbstractContextManager[None]:
    """Covers the work on a node in this walk. What it reports is read from the node at the end."""
    if not _is_on() or node.kind == kinds.DECISION:
        return contextlib.nullcontext()
    return _span(run, tree, node, request)


def note_cost(charge: Node) -> None:
    """Put a tool's charge on the tool's own span, which is the current one."""
    if _is_on():
        from opentelemetry import trace

        trace.get_current_span().set_attributes(_cost(charge))


@contextlib.contextmanager
def _span(run: RunRecord, tree: Tree, node: Node, request: Request | None) -> Iterator[None]:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    name, attributes = _describe(run, tree, node, request)
    earlier = _earlier_span(run, tree, node) if node.path == run.path else None
    with trace.get_tracer("tenuto").start_as_current_span(
        name,
        TraceContextTextMapPropagator().extract({"traceparent": earlier}) if earlier else None,
        trace.SpanKind.CLIENT if node.model else trace.SpanKind.INTERNAL,
        attributes,
        record_exception=False,  # An error's text may quote content.
        set_status_on_exception=False,
    ) as current:
        if not (node.model or node.detail.trace):
            node.detail.trace = traceparent()
        try:
            yield
        finally:
            current.set_attributes(_outcome(node))
            if node.error:
                current.set_status(trace.StatusCode.ERROR)
            if settings().trace_content:
                content = _content(node, request).items()
                current.set_attributes({key: json.dumps(value) for key, value in content})


def _earlier_span(run: RunRecord, tree: Tree, top: Node) -> str | None:
    """A walk after a wait, or on a worker, joins the trace in which its run began."""
    above = tree.get(paths.parent_of(top.path)) if top.path else None
    noted: str | None = top.detail.trace or (above.detail.trace if above else None)
    return noted or run.options.get("trace")


def _describe(
    run: RunRecord, tree: Tree, node: Node, request: Request | None
) -> tuple[str, dict[str, Any]]:
    attributes: dict[str, Any] = {"tenuto.run_id": node.run_id, "tenuto.path": node.path}
    if run.conversation:
        attributes["gen_ai.conversation.id"] = run.conversation
    if node.model:
        provider, model = split_name(node.model)
        operation = "chat" if request else "embeddings"
        attributes["gen_ai.provider.name"] = _PROVIDERS.get(provider.prefix, provider.prefix)
        attributes["gen_ai.request.model"] = subject = model
        if request:
            attributes["gen_ai.request.max_tokens"] = node.detail.max_tokens or request.max_tokens
    elif node.kind == kinds.COMPACTION:
        agent = (tree.handoff_before(node.path) or tree[paths.parent_of(node.path)]).name
        attributes |= {"gen_ai.agent.name": agent, "tenuto.reason": node.given["reason"]}
        return f"{node.kind} {agent}", attributes
    elif node.kind in _OPERATIONS:
        operation, key = _OPERATIONS[node.kind]
        attributes[key] = subject = node.name
    else:
        return f"{node.kind} {node.name}", attributes
    return f"{operation} {subject}", {**attributes, "gen_ai.operation.name": operation}


def _outcome(node: Node) -> dict[str, Any]:
    outcome: dict[str, Any] = {"tenuto.status": node.status}
    if node.error:
        outcome["error.type"] = node.error["type"]
    if node.model:
        outcome |= {
            "gen_ai.usage.input_tokens": node.usage.input_tokens,
            "gen_ai.usage.output_tokens": node.usage.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": node.usage.cached_tokens,
            "gen_ai.usage.cache_creation.input_tokens": node.usage.cache_write_tokens,
            **_cost(node),
        }
    return outcome


def _cost(node: Node) -> dict[str, Any]:
    return {"tenuto.cost_usd": float(to_usd(node.cost)), "tenuto.cost_is_estimated": node.estimated}


def _content(node: Node, request: Request | None) -> dict[str, Any]:
    """Prompts, replies and tool data, in the shapes that the conventions give them."""
    content: dict[str, Any] = {}
    is_done = node.status == "completed"
    if request:
        content["gen_ai.system_instructions"] = [{"type": "text", "content": request.instructions}]
        content["gen_ai.input.messages"] = [_message(message) for message in request.messages]
        if is_done:
            reply = REPLIES.load(node.result)
            content["gen_ai.output.messages"] = [{**_message(reply), "finish_reason": reply.finish}]
    elif node.kind in kinds.TOOLS:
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
