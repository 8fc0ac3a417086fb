"""The agent loop: ask the model, run the tools that it calls, and go on until it answers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NoReturn, Protocol

from tenuto.agents.compaction.compactor import Compactor
from tenuto.agents.compaction.options import Compaction
from tenuto.agents.handoffs.options import HandoffList
from tenuto.agents.handoffs.tenure import Answer, Tenure, granted_transfer, with_one_transfer
from tenuto.agents.middleware import Middleware, layers_for
from tenuto.agents.model_calls import ModelCalls
from tenuto.agents.model_choice import ModelChoice
from tenuto.agents.output import BadReply, Output, Rejected, correction
from tenuto.agents.prompts import result_messages
from tenuto.agents.tools.calls import CallToTool, RefusedCall, run_calls
from tenuto.agents.tools.deferred import OfferedTools
from tenuto.agents.tools.final import answer_in, final_call
from tenuto.agents.tools.toolbox import Toolbox
from tenuto.agents.turns import Turns, is_starved
from tenuto.errors import LimitReached, ModelError
from tenuto.execution import Context, Runnable, Scope, steering
from tenuto.execution.runnable import DepsFactory
from tenuto.messages import Message, Reply, ToolCall
from tenuto.nodes import Node, paths

_NOT_FINAL = BadReply(
    "That answer was not delivered, because a new message came first. Act on the message, and then "
    "give your whole answer again."
)


class AgentSpec(Protocol):
    """What the loop, and an estimate of it, read of an `Agent`."""

    name: str
    instructions: str | Callable[[Context[Any]], Any]
    model: ModelChoice
    output: Output
    toolbox: Toolbox
    first_tool: str | None
    handoffs: HandoffList
    middleware: tuple[Middleware, ...]
    deps_factory: DepsFactory | None
    compaction: Compaction | None
    max_steps: int | None
    max_tokens: int | None
    max_tool_calls: int
    max_reasks: int


class Loop:
    """One invocation of an agent. On a replay, each turn and tool call returns its saved result."""

    def __init__(
        self,
        agent: AgentSpec,
        scope: Scope,
        tools: OfferedTools,
        calls: ModelCalls,
        history: Compactor,
        tenure: Tenure,
    ) -> None:
        self._agent = agent
        self._scope = scope
        self._tools = tools
        self._calls = calls
        self._history = history
        self._tenure = tenure
        self._turns = Turns(scope, calls, history, agent.max_tokens)
        self._turns.required_tool = agent.first_tool

    async def run(self) -> Any:
        async with self._turns:
            return await self._run()

    async def _run(self) -> Any:
        agent, scope, turns = self._agent, self._scope, self._turns
        before = step = self._tenure.first_step - 1
        reasks = 0
        while True:
            step += 1
            turn = paths.turn(scope.path, step)
            # The last step forbids tools, so that the model answers with what it has.
            is_last = step - before >= (agent.max_steps or step + 1) and not self._was_not_last(
                step
            )
            reply = await self._take_turn(step, allow_tools=not is_last)
            is_spent = scope.tree[turn].detail.is_last_call
            if is_spent or (is_last and self._tools.calls):
                scope.node.detail.limit = "budget" if is_spent else "max_steps"

            if reply.finish == "filtered":
                self._give_up(turn, ModelError("The provider's content filter withheld the reply."))
            if not is_last and turns.makes_room_after(step, reply):
                continue
            if is_starved(reply) and not self._went_past(step):
                self._give_up(turn, self._starved(turn))

            tools, may_call = self._tools_at(turn), not (is_last or is_spent)
            is_early = may_call and self._skips_first_tool(turn, reply)
            added, final = list[Message](), None
            if may_call and not is_early and self._wants_tools(reply, tools):
                results = await run_calls(scope, turn, self._handlers(turn, reply, tools))
                for result, node in results:
                    self._calls.reuse_output(result, node)
                added, final = result_messages(results), final_call(results)
                if transfer := granted_transfer(results):
                    if isinstance(outcome := await self._tenure.hand_over(transfer, step), Answer):
                        return outcome.value
                    added.append(outcome)
                if self._tools.note(added):
                    self._history.offer(self._tools.specs)
            if final or not added:
                try:
                    if is_early:
                        raise BadReply(f"Call {agent.first_tool} first.")
                    if delivered := await self._deliver(step, reply, final):
                        return delivered.value
                    added += correction(reply, _NOT_FINAL, has_results=bool(final))
                except BadReply as problem:
                    reasks += 1
                    if is_last or reasks > agent.max_reasks:
                        self._run_out_of_tries(step, is_last, problem)
                    added += correction(reply, problem, has_results=bool(final))
            turns.add(step, (reply, *added))

    async def _deliver(self, step: int, reply: Reply, final: Node | None) -> Answer | None:
        """The answer in a reply, or in a final tool's call, unless a message has come first."""
        scope, output = self._scope, self._agent.output
        answer = answer_in(final, output) if final else output.read(reply)
        answer, is_replaced = await output.checked(scope, step, answer)
        is_spent = scope.tree[paths.turn(scope.path, step)].detail.is_last_call
        if not await self._is_final(step, is_spent):
            return None
        if reply.finish == "length":
            scope.node.detail.limit = "max_tokens"
        if final or is_replaced:
            output.show(scope, answer)
        return Answer(answer)

    def _skips_first_tool(self, turn: str, reply: Reply) -> bool:
        """Whether the first tool is still due, and this reply does not call it."""
        name, tree = self._turns.required_tool, self._scope.tree
        if name is None:
            return False
        offered = tree[turn].detail.offered
        is_called = reply.finish == "stop" and any(call.name == name for call in reply.tool_calls)
        # Middleware may have taken the tool away, or a deploy added it after these calls began.
        is_hidden = offered is not None and name not in offered
        if is_called or is_hidden or tree.get(paths.tool_call(turn, 0)):
            self._turns.required_tool = None
        return self._turns.required_tool is not None

    async def _take_turn(self, step: int, *, allow_tools: bool) -> Reply:
        """The reply for this step, to a request that has every steering message sent so far."""
        added = 0
        while True:
            messages = await steering.take_messages(self._scope, self._agent.name, step)
            if messages[added:]:
                self._turns.add(step, messages[added:], is_pinned=True)
            added = len(messages)
            with suppress(steering.Interrupted):
                return await self._turns.take(step, allow_tools=allow_tools)

    async def _is_final(self, step: int, is_spent: bool) -> bool:
        """Whether this step's answer stands, because no steering message calls for another."""
        scope, name = self._scope, self._agent.name
        if is_spent:
            scope.node.detail.has_answered = True
        # Middleware may act on the answer that it is given, so that one cannot be taken back.
        while not await steering.take_messages(scope, name, step + 1):
            if not self._tenure.is_wrapped or await steering.refuse_further(scope, name):
                return True
        return False

    def _tools_at(self, turn: str) -> Mapping[str, CallToTool]:
        """The agent's own, and the one that reads its history back once that is shortened."""
        history = self._history
        if not (history.is_shortened or self._scope.tree.get(paths.tool_call(turn, 0))):
            return self._tools.calls
        history.reader.keeps_kinds = bool(layers_for(self._tenure.middleware, "model"))
        reader = CallToTool(history.reader, layers_for(self._tenure.middleware, "tool"))
        return {**self._tools.calls, reader.name: reader}

    def _wants_tools(self, reply: Reply, tools: Mapping[str, CallToTool]) -> bool:
        """Calls in a reply that was cut off may be incomplete, and are never run."""
        if not tools:
            return False  # An invented call is an unusable answer, and counts as a re-ask.
        names = (call.name for call in reply.tool_calls)
        return reply.finish == "stop" and not all(map(self._agent.output.is_answer, names))

    def _handlers(
        self, turn: str, reply: Reply, tools: Mapping[str, CallToTool]
    ) -> list[tuple[ToolCall, Runnable]]:
        """What is to answer each call. Only tools that middleware left in the request may run."""
        names, calls = self._scope.tree[turn].detail.offered, reply.tool_calls
        offered = {n: call for n, call in tools.items() if names is None or n in names}
        handlers = [self._handler(turn, offered, place, call) for place, call in enumerate(calls)]
        return list(zip(calls, with_one_transfer(handlers), strict=True))

    def _handler(
        self, turn: str, offered: Mapping[str, CallToTool], position: int, call: ToolCall
    ) -> Runnable:
        most = self._agent.max_tool_calls
        if self._agent.output.is_answer(call.name):
            return RefusedCall(call.name, "Give your answer on its own, after the tools' results.")
        # A deploy that defers a tool does not undo a call to it that has begun.
        has_begun = self._scope.tree.get(paths.tool_call(turn, position))
        if self._tools.holds_back(call.name) and not (has_begun and call.name in offered):
            return RefusedCall(
                call.name, "Not run: it was not loaded. It is now, so call it again."
            )
        if call.name not in offered:
            known = ", ".join(filterfalse(self._tools.holds_back, offered)) or "none"
            return RefusedCall(call.name, f"There is no such tool. Your tools: {known}.")
        if position >= most:
            return RefusedCall(call.name, f"Not run: past the limit on calls in a step ({most}).")
        return offered[call.name]

    def _went_past(self, step: int) -> bool:
        """A limit that a deploy has lowered does not undo steps that were taken."""
        agent, tree = self._scope.path, self._scope.tree
        following = paths.tool_call(paths.turn(agent, step), 0), paths.turn(agent, step + 1)
        return any(map(tree.get, following))

    def _was_not_last(self, step: int) -> bool:
        """`_went_past`, unless it was only a steering message that took it past the limit."""
        agent, tree = self._scope.path, self._scope.tree
        if steering.messages_before(tree, agent, step + 1):
            return tree.get(paths.tool_call(paths.turn(agent, step), 0)) is not None
        return self._went_past(step)

    def _run_out_of_tries(self, step: int, is_last: bool, problem: BadReply) -> None:
        """Fail, unless the run has gone on from here before, or is being retried to that end."""
        scope, error = self._scope, self._out_of_tries(is_last, problem)
        detail = scope.node.detail
        if not isinstance(problem, Rejected):
            if not self._went_past(step):
                self._give_up(paths.turn(scope.path, step), error)
        # A verdict and what led to it are finished work, so `retry` takes a further step.
        elif not (detail.gave_up_at == step or scope.tree.get(paths.turn(scope.path, step + 1))):
            detail.gave_up_at = step
            raise error from None

    def _out_of_tries(self, is_last: bool, problem: BadReply) -> LimitReached:
        agent = self._agent
        limit = f"max_steps={agent.max_steps}" if is_last else f"max_reasks={agent.max_reasks}"
        return LimitReached(
            f"{agent.name} reached {limit} without a usable answer "
            f"(max_tokens={self._turns.max_tokens}). It was last told: {problem}"
        )

    def _starved(self, turn: str) -> LimitReached:
        limit = self._scope.tree[turn].detail.max_tokens
        return LimitReached(
            f"{self._agent.name} used all of max_tokens={limit} before it said anything, as a "
            "model does that is still reasoning. Raise max_tokens, or ask for less reasoning."
        )

    def _give_up(self, turn: str, error: Exception) -> NoReturn:
        """Blames the reply, so that `retry` asks again and does not replay it."""
        self._scope.causes += [node.path for node in self._scope.tree.below(turn)]
        raise error from None
