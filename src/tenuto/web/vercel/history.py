"""A stored conversation as the messages that a page starts with."""

from typing import Any

from tenuto import runs
from tenuto.agents.prompts import prompt_from
from tenuto.checks import check_count, check_label
from tenuto.journal.database import database
from tenuto.journal.runs import blobs
from tenuto.nodes import paths
from tenuto.runs.run import Run
from tenuto.runs.views import ToolUse
from tenuto.values import as_text
from tenuto.web.vercel.chunks import call_id


async def vercel_messages(
    conversation: str, *, approvals: bool = False, turns: int = 50
) -> list[dict[str, Any]]:
    """A conversation's last turns, as the JSON for `useChat({messages})`.

    Args:
        conversation: The conversation's id.
        approvals: Include the open approvals, for a visitor who may answer them.
        turns: The most turns to return. A turn is a user's message and its answer.
    """
    check_label(conversation, "A conversation's id")  # To `runs.list`, None means everybody's.
    messages: list[dict[str, Any]] = []
    for summary in reversed(
        await runs.list(conversation=conversation, limit=check_count(turns, "turns"))
    ):
        run = await runs.load(summary.id)
        (given,) = (await database().read(blobs.fetch, [run.snapshot.record.input])).values()
        said = [{"type": "text", "text": prompt_from(given.value).text}]
        messages.append({"id": f"{run.id}-user", "role": "user", "parts": said})
        if parts := _parts(run, approvals):
            metadata = {"runId": run.id, "status": run.status}
            messages.append(
                {"id": run.id, "role": "assistant", "parts": parts, "metadata": metadata}
            )
    return messages


def _parts(run: Run[Any], approvals: bool) -> list[dict[str, Any]]:
    asked = {paths.parent_of(wait.path): wait for wait in run.waits if wait.kind == "approval"}
    own = [call for call in run.tool_calls if len(paths.split(call.path)) == paths.TOOL_CALL_DEPTH]
    finished = {call.path for call in run.tool_results}
    parts = [_call(run, c) | _state(c, c.path in finished) for c in own if c.path not in asked]
    if approvals and asked:
        parts.append({"type": "step-start"})
        parts += [
            _call(run, call)
            | {"state": "approval-requested", "approval": {"id": wait.id}, "input": wait.arguments}
            for call in run.tool_calls
            if (wait := asked.get(call.path))
        ]
    if run.status == "completed":
        is_text = isinstance(run.output, str)
        parts.append(
            {"type": "text", "text": run.output}
            if is_text
            else {"type": "data-output", "data": run.output}
        )
    return parts


def _call(run: Run[Any], call: ToolUse) -> dict[str, Any]:
    return {
        "type": f"tool-{call.name}",
        "toolCallId": call_id(run.id, call.path),
        "input": call.arguments,
    }


def _state(call: ToolUse, is_finished: bool) -> dict[str, Any]:
    if not is_finished:
        return {"state": "input-available"}
    if call.is_error:
        return {"state": "output-error", "errorText": as_text(call.result)}
    return {"state": "output-available", "output": call.result}
