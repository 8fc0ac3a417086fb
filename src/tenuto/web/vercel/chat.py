"""One call from a `useChat` request to its streaming response."""

import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tenuto.agents.agent import Agent
from tenuto.agents.handoffs.team import Member, team_of
from tenuto.checks import check_label
from tenuto.errors import AnswerRefused, InputError, RunFailed
from tenuto.execution import Host, Runnable
from tenuto.journal.database import database
from tenuto.journal.runs import creation, records
from tenuto.nodes import digest, paths
from tenuto.pricing import Budgets
from tenuto.redaction import redact
from tenuto.runs.callers import lacks_objects
from tenuto.runs.definition import Definition
from tenuto.runs.following import read_current
from tenuto.runs.launch import RunOptions
from tenuto.values import as_text, jsonable, traits
from tenuto.web.sse import EventStream, frame
from tenuto.web.vercel.chunks import Chunks, call_id
from tenuto.web.vercel.request import ChatRequest, ClientMessage, read_request
from tenuto.workflows.steps.choice import Choice
from tenuto.workflows.workflow import Workflow

logger = logging.getLogger("tenuto")


async def vercel_chat(
    request: Request,
    agent: Definition[Any],
    *,
    conversation: str,
    approver: str | None = None,
    deps: Any = None,
    budget: Budgets = None,
    metadata: Mapping[str, Any] | None = None,
    show_cost: bool = False,
) -> Response:
    """Answer the last message of a `useChat` request. The history comes from the journal.

    Args:
        request: The client's POST, with a user's message or with answers to approvals.
        agent: The agent or workflow that answers.
        conversation: The only conversation that this request may read, extend or answer in.
        approver: Who the visitor is, if they may approve tool calls. Otherwise they may not.
        deps: What the agent's tools get as `ctx.deps`.
        budget: The budget of each message's run.
        metadata: Labels to store with each message's run.
        show_cost: Put the run's cost in the message's metadata.

    Returns:
        A response that streams the answer in the AI SDK's UI message protocol.

    Raises:
        HTTPException: The request is malformed or too large, the visitor may not approve, or the
            conversation is not in a state to take the message.
    """
    check_label(conversation, "conversation=")
    chat = await read_request(request)
    message = chat.message
    options = RunOptions(deps=deps, budget=budget, metadata=metadata, conversation=conversation)
    if message.role == "user":
        input = message.as_input()
        run_id, denied = await _run_for(chat, agent, conversation, deps), list[str]()
    else:
        input = None
        if not await _is_senders(conversation, metadata, deps):  # The approver lends it nothing.
            options, deps = RunOptions(conversation=conversation), None
        run_id, denied = await _save_answers(message, agent, conversation, approver, deps)
    chunks = Chunks(
        run_id,
        may_ask=partial(_may_need_approval, agent),
        offers_approvals=approver is not None,
        shows_cost=show_cost,
        announced={part.tool_call_id for part in message.parts if part.tool_call_id},
        denied=denied,
        speakers=list(_speakers(agent, "")),
    )
    frames = _frames(agent, input, options | RunOptions(id=run_id), chunks)
    return EventStream(frames, {"x-vercel-ai-ui-message-stream": "v1"})


def _speakers(runnable: Runnable, path: str) -> Iterator[str]:
    """The paths of the agents whose answer, if they run, is sure to be that of the whole run."""
    steps = list(runnable.parts().items())
    if isinstance(runnable, Agent):
        yield path
    elif isinstance(runnable, Workflow | Choice):
        for name, step in steps if isinstance(runnable, Choice) else steps[-1:]:
            yield from _speakers(step, paths.join(path, name))


def _may_need_approval(runnable: Runnable, tool: str) -> bool:
    def may_ask(member: Member) -> bool:
        call = member.parts().get(tool)
        return bool(call.tool.approval_policy.rule) if call else member.has_dynamic_part(tool)

    if isinstance(runnable, Agent):
        return any(map(may_ask, team_of(runnable).values()))
    return any(_may_need_approval(step, tool) for step in runnable.parts().values())


async def _frames(
    agent: Definition[Any], input: Any, options: RunOptions, chunks: Chunks
) -> AsyncGenerator[str, None]:
    yield frame({"type": "start"})
    try:
        async with agent.stream(input, **options) as events:
            async for event in events:
                for chunk in chunks.of(event):
                    yield frame(chunk)
    except Exception as error:
        logger.error("A chat message was not answered. %s", redact(str(error)))
        if not isinstance(error, RunFailed):  # That has had its chunk.
            yield frame({"type": "error", "errorText": "The assistant could not answer."})
    yield "data: [DONE]\n\n"


async def _run_for(chat: ChatRequest, agent: Definition[Any], conversation: str, deps: Any) -> str:
    """The id of the run that answers a message. A request that is sent twice is answered once."""
    db, message = database(), chat.message
    identity = message.id or secrets.token_hex(10)
    said = digest(as_text([conversation, identity, chat.position, message.as_input()]))
    for sending in count():
        run_id = digest(f"{said}{sending}")[:20]
        earlier = await db.read(records.find, run_id)
        if earlier is None or earlier.status != "cancelled":  # As by a dropped connection.
            break
    head = await db.read(creation.head_of, conversation)
    if head and head.id != run_id and (await read_current(db, head.id)).record.status == "waiting":
        raise HTTPException(409, "The previous message is still waiting for an answer.")
    if not (chat.regenerates and earlier and earlier.is_finished):
        return run_id
    if earlier.status == "failed":
        with contextlib.suppress(InputError):  # The conversation has moved on.
            await (await agent.load(run_id, deps=deps)).retry(proceed=False)
            return run_id
    return secrets.token_hex(10)


async def _is_senders(conversation: str, metadata: Mapping[str, Any] | None, deps: Any) -> bool:
    """Whether this request is from the sender of the message that waits."""
    head = await database().read(creation.head_of, conversation)
    options = records.Options(caller={} if deps is None else traits.of_caller(deps))
    return head is None or not creation.other_caller(head, jsonable(metadata or {}), options)


async def _save_answers(
    message: ClientMessage,
    agent: Definition[Any],
    conversation: str,
    approver: str | None,
    deps: Any,
) -> tuple[str, list[str]]:
    """Save the approvals in a message. Returns the run's id, and the ids of the denied calls.

    Only the yes or no is taken from the client, never a call's arguments.
    """
    answers = {answer.id: answer for answer in message.answers if answer.approved is not None}
    if not answers:
        raise HTTPException(400, "The last message is neither the user's nor an approval.")
    if approver is None:
        raise HTTPException(403, "You may not approve tool calls.")
    head = await database().read(creation.head_of, conversation)
    run = await agent.load(head.id, deps=deps) if head and head.name == agent.name else None
    waits = [w for w in run.waits if w.kind == "approval" and w.id in answers] if run else []
    if not (run and waits):
        raise HTTPException(409, "That approval is not open in this conversation.")
    if lacks_objects(Host(agent, deps), run.snapshot.record):
        raise HTTPException(409, "That message can go on only for the person who sent it.")
    try:
        for wait in waits:
            answer = answers[wait.id]
            if answer.approved:
                await run.approve(wait, by=approver, proceed=False)
            else:
                await run.deny(wait, reason=answer.reason or "", by=approver, proceed=False)
    except AnswerRefused as refusal:
        raise HTTPException(409, str(refusal)) from None
    denied = [wait for wait in waits if not answers[wait.id].approved]
    return run.id, [call_id(run.id, paths.parent_of(wait.path)) for wait in denied]
