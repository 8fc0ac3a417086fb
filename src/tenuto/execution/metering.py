"""The metered call: hold its worst-case price, send it once, and settle what it cost."""

import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from tenuto.errors import ModelError
from tenuto.events import Retracted, ThresholdCrossed
from tenuto.execution import failures, tracing
from tenuto.execution.halts import Aborted, OverBudget, Stopped
from tenuto.execution.lease import may_judge_others
from tenuto.execution.scope import Scope
from tenuto.journal.ledger.accounts import Account, node_key
from tenuto.journal.ledger.holds import Refused
from tenuto.journal.runs import calls
from tenuto.journal.runs.calls import RateLimit
from tenuto.messages import Request
from tenuto.models.backend import CallFailed
from tenuto.nodes import Blob, Node, kinds
from tenuto.pricing.money import format_usd, to_usd
from tenuto.settings import settings
from tenuto.usage import Usage

_LONGEST_RETRY_AFTER = 120
_LONGEST_BACKOFF = 30
_LONGEST_POLL = 0.25


@dataclass(frozen=True)
class MeteredResult:
    output: Blob
    usage: Usage | None
    cost: int | None
    """Nano-dollars, or None where the provider did not say."""
    starts_tools: bool = False


class Offer(Protocol):
    """One model's way to serve a call."""

    name: str
    retries: int
    pace: RateLimit

    async def worst_case(self, *, exact: bool) -> int:
        """`exact` asks for a tighter figure, even if that takes a request."""
        ...

    async def send(self) -> MeteredResult:
        """One attempt. Raises `CallFailed`."""
        ...


async def buy(
    scope: Scope,
    path: str,
    offers: Sequence[Offer],
    describe: Callable[[Node], None],
    *,
    caller: str,
    content: Collection[Blob] = (),
    request: Request | None = None,
) -> Node:
    """The completed call. Every model gets a try before any is tried again.

    `content` is the blobs that the call refers to and that are not stored yet. `request`
    is for traces, where the call is a chat.
    """
    ready_at = dict.fromkeys(offers, 0.0)
    tries = dict.fromkeys(offers, 0)
    problems: dict[str, str] = {}
    while ready_at:
        offer = min(ready_at, key=ready_at.__getitem__)
        if (delay := ready_at[offer] - time.monotonic()) > 0:
            await scope.walk.host.pause(delay)
        call = scope.new_node(path, kinds.MODEL, caller)
        describe(call)
        try:
            await _hold(scope, call, offer, content)
            with tracing.span(scope.walk.run, scope.tree, call, request):
                return await _send(scope, call, offer)
        except CallFailed as failure:
            tries[offer] += 1
            problems[offer.name] = f"{offer.name} (try {tries[offer]}): {failure}"
            delay = max(_backoff(tries[offer]), failure.retry_after or 0)
            ready_at[offer] = time.monotonic() + delay
            if (
                not failure.retryable
                or tries[offer] > offer.retries
                or delay > _LONGEST_RETRY_AFTER
            ):
                del ready_at[offer]
    raise ModelError(f"No model answered. {' '.join(problems.values())}")


def _backoff(tries: int) -> float:
    doubled = settings().retry_seconds * 2.0 ** min(tries - 1, 20)
    return min(doubled, _LONGEST_BACKOFF) * random.uniform(0.75, 1.25)


async def _send(scope: Scope, call: Node, offer: Offer) -> Node:
    try:
        async with scope.walk.host.abortable():
            purchase = await offer.send()
    except BaseException as error:
        outcome = error.outcome if isinstance(error, CallFailed) else "unknown"
        if isinstance(error, Stopped) and not isinstance(error, Aborted):
            outcome = "unsent"
        call.status, call.error = "failed", failures.describe(error, call.path)
        call.usage = Usage(calls=int(outcome != "unsent"))
        if outcome == "unknown":
            scope.emit(Retracted(path=call.path))
        await _settle(scope, call, None if outcome == "unknown" else 0)
        raise
    call.status, call.output = "completed", purchase.output
    call.usage = purchase.usage or call.usage
    scope.walk.keep(call.output)
    if purchase.starts_tools and not scope.is_reported and scope.node.kind == kinds.AGENT:
        _price(call, purchase.cost)
        scope.walk.save_soon(call)
    else:
        await _settle(scope, call, purchase.cost)
    return call


async def _hold(scope: Scope, call: Node, offer: Offer, content: Collection[Blob]) -> None:
    walk = scope.walk
    call.model, call.accounts, call.usage = offer.name, list(scope.accounts), Usage(calls=1)
    call.hold = await offer.worst_case(exact=False)
    is_exact, pause = False, 0.005
    while True:
        walk.host.check()
        call.open_hold, call.started_at = call.hold, time.time()
        obstacle = await walk.write(calls.open_call, call, offer.pace, content)
        if obstacle is None:
            scope.tree.add(call)
            return
        if isinstance(obstacle, Refused):
            if is_exact or not _lacks_money(obstacle.account):
                raise OverBudget(_refusal(obstacle.account, call), obstacle.account.key, call.path)
            call.hold, is_exact = min(call.hold, await offer.worst_case(exact=True)), True
            continue
        if pause == _LONGEST_POLL and may_judge_others(walk.db):
            await walk.db.retry_forever(calls.book_abandoned_holds)
        await walk.host.pause(pause * random.uniform(0.5, 1.5))
        pause = min(pause * 2, _LONGEST_POLL)


def _price(call: Node, cost: int | None) -> None:
    call.open_hold, call.ended_at = None, time.time()
    call.cost, call.estimated = (call.hold, True) if cost is None else (cost, False)


async def _settle(scope: Scope, call: Node, cost: int | None) -> None:
    _price(call, cost)
    events = await scope.walk.write(calls.close_call, call)
    if events is None:
        raise Stopped
    scope.publish(*events)
    if any(isinstance(event, ThresholdCrossed) for event in events):
        scope.walk.courier.nudge()


def _lacks_money(account: Account) -> bool:
    return not account.frozen and (account.max_calls is None or account.calls < account.max_calls)


def _refusal(account: Account, call: Node) -> str:
    if account.name:
        holder, fix = f"The shared budget {account.name!r}", "Raise it with `tenuto budgets`"
    elif account.key.startswith("run:"):
        holder, fix = "The run's budget", "Retry with a larger budget"
        if node_key(call.run_id, "") in (call.accounts or ()):
            fix += " (the budget= in its definition applies as well)"
    else:
        path = account.key.partition("\n")[2]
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
