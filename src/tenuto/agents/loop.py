"""The agent loop: ask the model, run the tools that it calls, and go on until it answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

from tenuto.agents.middleware import around
from tenuto.agents.model_calls import ModelCalls
from tenuto.agents.output import BadReply, correction
from tenuto.agents.prompts import presented
from tenuto.agents.tools.calls import CallToTool, RefusedCall, run_calls
from tenuto.agents.turns import take_turn
from tenuto.errors import LimitReached, ModelError
from tenuto.execution.runnable import Runnable
from tenuto.execution.scope import Scope
from tenuto.messages import Message, Reply, Request, ToolCall
from tenuto.nodes import paths

if TYPE_CHECKING:
    from tenuto.agents.agent import Agent


class Loop:
    def __init__(self, agent: Agent[Any], scope: Scope, tools: Mapping[str, CallToTool]) -> None:
        self._agent = agent
        self._scope = scope
        self._tools = tools
        self._calls = ModelCalls(agent.name, agent.models(scope.walk.model))

    async def run(self, request: Request) -> Any:
        agent, scope = self._agent, self._scope
        middleware = around(agent.middleware, "model")
        step = reasks = 0
        while True:
            step += 1
            turn = paths.join(scope.path, f"turn:{step}")
            # The last step forbids tools, so that the model answers with what it has.
            is_last = step >= agent.max_steps and not self._went_past(step)
            if is_last and request.tools:
                request = replace(request, allow_tools=False)
                scope.node.detail.limit = "max_steps"

            reply = await take_turn(scope, turn, request, self._calls, middleware)
            if reply.finish == "filtered":
                self._give_up(turn, ModelError("The provider's content filter withheld the reply."))

            if self._wants_tools(reply, step) and not is_last:
                added = await self._use_tools(turn, reply.tool_calls)
            else:
                try:
                    return self._read(reply)
                except BadReply as problem:
                    reasks += 1
                    if is_last or (reasks > agent.max_reasks and not self._went_past(step)):
                        self._give_up(turn, self._out_of_tries(is_last, problem))
                    added = correction(reply, problem)
            request = replace(request, messages=(*request.messages, reply, *added))

    def _wants_tools(self, reply: Reply, step: int) -> bool:
        """Calls in a reply that was cut off may be incomplete, and are never run."""
        if not (self._tools or self._has_begun(f"turn:{step}/tool:0")):
            return False  # An invented call is an unusable answer, and counts as a re-ask.
        names = (call.name for call in reply.tool_calls)
        return reply.finish == "stop" and not all(map(self._agent.output.is_answer, names))

    def _read(self, reply: Reply) -> Any:
        answer = self._agent.output.read(reply)
        if reply.finish == "length":
            self._scope.node.detail.limit = "max_tokens"
        return answer

    async def _use_tools(self, turn: str, calls: Sequence[ToolCall]) -> list[Message]:
        offered = self._offered(turn)
        handled = [(call, self._handler(offered, place, call)) for place, call in enumerate(calls)]
        results = await run_calls(self._scope, turn, handled)
        for result, node in results:
            self._calls.know(result, node)
        return presented(results)

    def _offered(self, turn: str) -> Mapping[str, CallToTool]:
        """The tools that were in the request, after middleware."""
        node = self._scope.tree.get(turn)
        names = node.detail.offered if node else None
        return {name: call for name, call in self._tools.items() if names is None or name in names}

    def _handler(
        self, offered: Mapping[str, CallToTool], position: int, call: ToolCall
    ) -> Runnable:
        most = self._agent.max_tool_calls
        if self._agent.output.is_answer(call.name):
            return RefusedCall(call.name, "Give your answer on its own, after the tools' results.")
        if call.name not in offered:
            known = ", ".join(offered) or "none"
            return RefusedCall(call.name, f"There is no such tool. Your tools: {known}.")
        if position >= most:
            return RefusedCall(call.name, f"Not run: past the limit on calls in a step ({most}).")
        return offered[call.name]

    def _went_past(self, step: int) -> bool:
        """A limit that a deploy has lowered does not undo steps that were taken."""
        return self._has_begun(f"turn:{step}/tool:0") or self._has_begun(f"turn:{step + 1}")

    def _has_begun(self, path: str) -> bool:
        return self._scope.tree.child(self._scope.node, path) is not None

    def _out_of_tries(self, is_last: bool, problem: BadReply) -> LimitReached:
        agent = self._agent
        limit = f"max_steps={agent.max_steps}" if is_last else f"max_reasks={agent.max_reasks}"
        return LimitReached(
            f"{agent.name} reached {limit} without a usable answer "
            f"(max_tokens={agent.max_tokens}). It was last told: {problem}"
        )

    def _give_up(self, turn: str, error: Exception) -> NoReturn:
        """Blames the reply, so that `retry` asks again and does not replay it."""
        self._scope.causes += [node.path for node in self._scope.tree.below(turn)]
        raise error from None
