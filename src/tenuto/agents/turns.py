"""One step's exchange with the model, and the middleware around it."""

from collections.abc import Sequence
from copy import copy
from itertools import count
from typing import Any

from tenuto.agents.middleware import Middleware, through
from tenuto.agents.model_calls import ModelCalls
from tenuto.execution.runnable import Runnable
from tenuto.execution.scope import Scope
from tenuto.messages import Reply, Request
from tenuto.models.replies import sanitize
from tenuto.nodes import kinds, paths
from tenuto.runs.report import REPLIES
from tenuto.values import Saved


async def take_turn(
    scope: Scope, path: str, request: Request, calls: ModelCalls, middleware: Sequence[Middleware]
) -> Reply:
    saved = scope.tree.get(path)
    # A turn that has begun keeps its form, even if a deploy has added or removed middleware.
    keeps_form = saved and (saved.kind == kinds.TURN or (saved.is_settled and saved.output))
    is_wrapped = saved.kind == kinds.TURN if saved and keeps_form else bool(middleware)
    if not is_wrapped:
        return await calls.call(scope, path, request)
    reply: Reply = await scope.enter_at(path, _WrappedTurn(calls, middleware), request)
    return reply


class _WrappedTurn(Runnable):
    """Saves the reply as the middleware left it, so that a replay need not run that again."""

    kind = name = kinds.TURN
    output_codec = REPLIES

    def __init__(self, calls: ModelCalls, middleware: Sequence[Middleware]) -> None:
        self._calls = calls
        self._middleware = middleware

    def accept(self, input: Any) -> Saved:
        return Saved(None)  # Each call stores the request that it sent.

    async def execute(self, scope: Scope, input: Request) -> Reply:
        numbers = count(1)
        # The agent's own calls may stream. Those of an agent that middleware consults never do.
        own, scope.is_muted = copy(scope), True
        exchanges: list[tuple[Request, Reply]] = []

        async def call(request: Request) -> Reply:
            path = paths.join(scope.path, f"call:{next(numbers)}")
            exchanges.append((request, reply := await self._calls.call(own, path, request)))
            return reply

        reply = await through(scope, self._middleware, "model", input, call)
        chosen = (request for request, each in exchanges if each.tool_calls == reply.tool_calls)
        sent = next(chosen, exchanges[-1][0] if exchanges else input)
        scope.node.detail.offered = [tool.name for tool in sent.tools if sent.allow_tools]
        return sanitize(reply, input.messages)
