"""The metered call: hold its worst-case price, send it once, and settle what it cost."""

import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from tenuto.errors import ModelError
from tenuto.events import Retracted, ThresholdCrossed
from tenuto.execution import tracing
from tenuto.execution.halts import Aborted, OverBudget, Stopped, describe_failure
from tenuto.execution.lease import may_judge_others
from tenuto.execution.scope import Scope
from tenuto.journal.ledger import accounts
from tenuto.journal.ledger.accounts import Account
from tenuto.journal.ledger.holds import Refused
from tenuto.journal.runs import calls
from tenuto.journal.runs.calls import RateLimit
from tenuto.messages import Request
from tenuto.models.backend import CallFailed
from tenuto.models.model import ModelBase
from tenuto.nodes import Blob, Node, kinds
from tenuto.pricing import format_usd, to_usd
from tenuto.settings import settings
from tenuto.usage import Usage

_LONGEST_RETRY_AFTER = 120
_LONGEST_BACKOFF = 30
_LONGEST_POLL = 0.25


@dataclass(frozen=True)
class MeteredResult:
    """A model's answer, and what it cost."""

    output: Blob
    usage: Usage | None
    cost: int | None
    """Nano-dollars, or None where the provider did not say."""
    starts_tools: bool = False
    """The reply calls tools, so it can be saved in one commit with their start."""


class ModelRequest(Protocol):
    """A request that is ready for one model: a chat, or texts to embed."""

    @property
    def model(self) -> ModelBase: ...

    async def worst_case(self, *, exact: bool) -> int:
        """In nano-dollars. `exact` asks for a tighter figure, even if that takes a request."""
        ...

    async def send(self) -> MeteredResult:
        """One attempt. Raises `CallFailed`."""
        ...


async def send_metered(
    scope: Scope,
    path: str,
    candidates: Sequence[ModelRequest],
    describe: Callable[[Node], None],
    *,
    caller: str,
    content: Collection[Blob] = (),
    request: Request | None = None,
) -> Node:
    """Get an answer, with retries and failover, and return the call's completed node.

    Args:
        candidates: In failover order. Each gets a try before any is tried again.
        describe: Records on each attempt's node what was asked.
        caller: The name of the agent or knowledge base that pays.
        content: The blobs that the call refers to, and that are not stored yet.
        request: For traces, where the call is a chat.
    """
    ready_at = dict.fromkeys(candidates, 0.0)
    tries = dict.fromkeys(candidates, 0)
    problems: dict[str, str] = {}
    while ready_at:
        candidate = min(ready_at, key=ready_at.__getitem__)
        if (delay := ready_at[candidate] - time.monotonic()) > 0:
            await scope.walk.host.pause(delay)
        call = scope.new_node(path, kinds.MODEL, caller)
        describe(call)
        try:
            await _hold(scope, call, candidate, content)
            with tracing.span(scope.walk.run, scope.tree, call, request):
                return await _send(scope, call, candidate)
        except CallFailed as failure:
            tries[candidate] += 1
            model, tried = candidate.model, tries[candidate]
            problems[model.name] = f"{model.name} (try {tried}): {failure}"
            delay = max(_backoff(tried), failure.retry_after or 0)
            ready_at[candidate] = time.monotonic() + delay
            if not failure.retryable or tried > model.retries or delay > _LONGEST_RETRY_AFTER:
                del ready_at[candidate]
    raise ModelError(f"No model answered. {' '.join(problems.values())}")


def _backoff(tries: int) -> float:
    doubled = settings().retry_seconds * 2.0 ** min(tries - 1, 20)
    return min(doubled, _LONGEST_BACKOFF) * random.uniform(0.75, 1.25)


async def _send(scope: Scope, call: Node, candidate: ModelRequest) -> Node:
    try:
        async with scope.walk.host.abortable():
            result = await candidate.send()
    except BaseException as error:
        outcome = error.outcome if isinstance(error, CallFailed) else "unknown"
        if isinstance(error, Stopped) and not isinstance(error, Aborted):
            outcome = "unsent"
        call.status, call.error = "failed", describe_failure(error, call.path)
        call.usage = Usage(calls=int(outcome != "unsent"))
        if outcome == "unknown":
            scope.emit(Retracted(path=call.path))
        await _settle(scope, call, None if outcome == "unknown" else 0)
        raise
    call.status, call.output = "completed", result.output
    call.usage = result.usage or call.usage
    scope.walk.stage_blobs(call.output)
    if result.starts_tools and not scope.is_reported and scope.node.kind == kinds.AGENT:
        _record_cost(call, result.cost)
        scope.walk.save_soon(call)
    else:
        await _settle(scope, call, result.cost)
    return call


async def _hold(
    scope: Scope, call: Node, candidate: ModelRequest, content: Collection[Blob]
) -> None:
    walk = scope.walk
    model = candidate.model
    rate_limit = RateLimit(model.max_concurrent, model.per_minute)
    call.model, call.accounts, call.usage = model.name, list(scope.accounts), Usage(calls=1)
    call.hold = await candidate.worst_case(exact=False)
    is_exact, pause = False, 0.005
    while True:
        walk.host.check()
        call.open_hold, call.started_at = call.hold, time.time()
        obstacle = await walk.write(calls.open_call, call, rate_limit, content)
        if obstacle is None:
            scope.tree.add(call)
            return
        if isinstance(obstacle, Refused):
            if is_exact or not _lacks_money(obstacle.account):
                raise OverBudget(_refusal(obstacle.account, call), obstacle.account.key, call.path)
            call.hold, is_exact = min(call.hold, await candidate.worst_case(exact=True)), True
            continue
        if pause == _LONGEST_POLL and may_judge_others(walk.db):
            await walk.db.retry_forever(calls.book_abandoned_holds)
        await walk.host.pause(pause * random.uniform(0.5, 1.5))
        pause = min(pause * 2, _LONGEST_POLL)


def _record_cost(call: Node, cost: int | None) -> None:
    call.open_hold, call.ended_at = None, time.time()
    call.cost, call.estimated = (call.hold, True) if cost is None else (cost, False)


async def _settle(scope: Scope, call: Node, cost: int | None) -> None:
    _record_cost(call, cost)
    events = await scope.walk.write(calls.close_call, call)
    if events is None:
        raise Stopped
    scope.publish(*events)
    if any(isinstance(event, ThresholdCrossed) for event in events):
        scope.walk.dispatcher.wake()


def _lacks_money(account: Account) -> bool:
    return not account.frozen and (account.max_calls is None or account.calls < account.max_calls)


def _refusal(account: Account, call: Node) -> str:
    if account.name:
        holder, fix = f"The shared budget {account.name!r}", "Raise it with `tenuto budgets`"
    elif accounts.is_run(account.key):
        holder, fix = "The run's budget", "Retry with a larger budget"
        if accounts.node_key(call.run_id, "") in (call.accounts or ()):
            fix += " (the budget= in its definition applies as well)"
    else:
        path = accounts.path_of(account.key)
        holder = f"The budget of {path!r}" if path else "The budget in the definition"
        fix = "Raise it in the code"
    if account.frozen:
        return f"{holder} is frozen."
    if not _lacks_money(account):
        return f"{holder} allows {account.max_calls} model calls, and all are used. {fix}."
    cap = account.cap or 0
    left, whole, needed = (
        format_usd(to_usd(n)) for n in (max(cap - account.spent, 0), cap, call.hold)
    )
    return (
        f"{holder} has {left} of {whole} left, and the next call to {call.model} could cost up "
        f"to {needed}. {fix}, or lower max_tokens."
    )
