"""The metered call: hold its worst-case price, send it once, and settle what it cost."""

import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from sqlalchemy import Connection

from tenuto.errors import ModelError
from tenuto.events import Retracted, ThresholdCrossed
from tenuto.execution import tracing
from tenuto.execution.halts import Aborted, OverBudget, Stopped, describe_failure
from tenuto.execution.lease import may_judge_others
from tenuto.execution.scope import Scope
from tenuto.journal.database import Database
from tenuto.journal.ledger import accounts, servers
from tenuto.journal.ledger.accounts import Account
from tenuto.journal.ledger.admission import Paused, Terms
from tenuto.journal.ledger.holds import Refused
from tenuto.journal.runs import calls
from tenuto.messages import Request
from tenuto.models.backend import CallFailed, Delivery, current_delivery
from tenuto.models.base import ModelBase
from tenuto.nodes import Blob, Node, kinds
from tenuto.pricing import format_usd, to_usd
from tenuto.pricing.margins import NO_MARGIN, Margin, TokenBound, margin_for
from tenuto.settings import settings
from tenuto.usage import Usage

_LONGEST_RETRY_AFTER = 120
_LONGEST_BACKOFF = 30
_CONTENT_REFUSALS = (400, 404, 413, 415, 422)
_LONGEST_POLL = 0.25
_PAUSED_POLL = 2
_OUTAGE = f"Its last {servers.FAILURES_BEFORE_PAUSE} calls or more had no known outcome."

_margins: dict[str | None, Margin] = {}
"""By server, as last seen. Only a guess, which the transaction that takes a hold corrects."""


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

    @property
    def timeout(self) -> float:
        """The seconds allowed for one attempt."""
        ...

    async def bound(self, *, exact: bool) -> TokenBound:
        """`exact` asks for a tighter figure, even if that takes a request."""
        ...

    def price(self, input_tokens: int, output_tokens: int) -> int:
        """The most that so many tokens can cost, in nano-dollars."""
        ...

    @property
    def price_sample(self) -> int:
        """A figure that changes with the model's price, and not with the request."""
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

    Raises:
        ModelError: No model answered. It has a cause only if the request's content may be to
            blame, and waiting would not help.
    """
    ready_at = dict.fromkeys(candidates, 0.0)
    tries = dict.fromkeys(candidates, 0)
    paused_since: dict[ModelRequest, float] = {}
    problems: dict[str, str] = {}
    failures: dict[ModelRequest, CallFailed] = {}
    while ready_at:
        candidate = min(ready_at, key=ready_at.__getitem__)
        model = candidate.model
        if (delay := ready_at[candidate] - time.monotonic()) > 0:
            await scope.walk.host.pause(delay)
        call = scope.new_node(path, kinds.MODEL, caller)
        describe(call)
        held = await _hold(scope, call, candidate, content, tries[candidate])
        if isinstance(held, Paused):
            now = time.monotonic()
            left = paused_since.setdefault(candidate, now) + _patience(candidate) - now
            ready_at[candidate] = now + min(held.seconds or _LONGEST_POLL, _PAUSED_POLL, left)
            if left <= 0:
                problems.setdefault(model.name, f"{model.name} was not tried.")
                problems[model.name] += f" {_OUTAGE}"
                del ready_at[candidate]
            continue
        try:
            with tracing.span(scope.walk.run, scope.tree, call, request):
                return await _send(scope, call, candidate, held)
        except CallFailed as failure:
            tried = tries[candidate] = tries[candidate] + 1
            problems[model.name] = f"{model.name} (try {tried}): {failure}"
            failures[candidate] = failure
            delay = max(_backoff(tried), failure.retry_after or 0)
            ready_at[candidate] = time.monotonic() + delay
            if not failure.retryable or tried > model.retries or delay > _LONGEST_RETRY_AFTER:
                del ready_at[candidate]
    may_pass = any(each not in failures or failures[each].retryable for each in candidates)
    refusals = (failure for failure in failures.values() if failure.status in _CONTENT_REFUSALS)
    cause = None if may_pass else next(refusals, None)
    raise ModelError(f"No model answered. {' '.join(problems.values())}") from cause


def _patience(candidate: ModelRequest) -> float:
    """How long a call waits for a paused server: as long as all its own attempts might take."""
    return candidate.timeout * (candidate.model.retries + 1)


def _backoff(tries: int) -> float:
    doubled = settings().retry_seconds * 2.0 ** min(tries - 1, 20)
    return min(doubled, _LONGEST_BACKOFF) * random.uniform(0.75, 1.25)


async def _send(scope: Scope, call: Node, candidate: ModelRequest, bound: TokenBound) -> Node:
    report: Callable[[Connection], None] | None = None
    current_delivery.set(delivery := Delivery())
    try:
        result = await scope.walk.host.request(candidate.send)
    except GeneratorExit:  # Its event loop is gone. The hold is booked as after a crash.
        raise
    except BaseException as error:
        outcome = error.outcome if isinstance(error, CallFailed) else "unknown"
        was_not_begun = isinstance(error, Stopped) and not isinstance(error, Aborted)
        if was_not_begun or not delivery.may_have_left:
            outcome = "unsent"
        call.status, call.error = "failed", describe_failure(error, call.path)
        call.usage = Usage(calls=int(outcome != "unsent"))
        if outcome == "unknown":
            scope.emit(Retracted(path=call.path))
            if call.server and isinstance(error, CallFailed):
                pause, began = 2 * settings().retry_seconds, call.started_at
                report = partial(
                    servers.record_failure, key=call.server, began=began, first_pause=pause
                )
        await _settle(scope, call, None if outcome == "unknown" else 0, report)
        raise
    call.status, call.output = "completed", result.output
    call.usage = result.usage or call.usage
    scope.walk.stage_blobs(call.output)
    if call.server:
        margin = margin_for(bound, candidate.price, call.usage, result.cost)
        if margin is not NO_MARGIN:
            report = partial(servers.widen_margin, key=call.server, margin=margin)
    is_quiet = not (report or scope.is_reported)
    if result.starts_tools and is_quiet and scope.node.kind == kinds.AGENT:
        _record_cost(call, result.cost)
        scope.walk.save_soon(call)
    else:
        await _settle(scope, call, result.cost, report)
    return call


async def _hold(
    scope: Scope, call: Node, candidate: ModelRequest, content: Collection[Blob], tries: int
) -> TokenBound | Paused:
    """Wait until the call may begin, and hold its price. Returns the bound that the hold is for."""
    walk, model = scope.walk, candidate.model
    bound, destination = await candidate.bound(exact=False), model._destination
    call.model, call.accounts, call.usage = model.name, list(scope.accounts), Usage(calls=1)
    # A margin is relative to a price, so a corrected price starts without one.
    call.server = destination.server and f"{destination.server}:{candidate.price_sample}"
    call.quota = destination.quota
    limits = model.max_concurrent, model.per_minute, model.tokens_per_minute
    probe_delay = min(tries, 2) * settings().retry_seconds / 2
    margin, is_exact, pause = _margins.get(call.server, NO_MARGIN), False, 0.005
    while True:
        walk.host.check()
        call.open_hold = call.hold = margin.hold(bound, candidate.price)
        call.held_tokens, call.started_at = margin.tokens(bound), time.time()
        input_tokens = bound.input + margin.input_tokens
        terms = Terms(*limits, destination.is_known, input_tokens, margin, probe_delay)
        match obstacle := await walk.write(calls.open_call, call, terms, content):
            case None:
                scope.tree.add(call)
                return bound
            case Margin():
                margin = _margins[call.server] = obstacle
            case Refused(account) if is_exact or not _lacks_money(account):
                can_shrink = candidate.price(0, bound.output) < candidate.price(0, 2 * bound.output)
                reason = _refusal(account, call, margin, can_shrink)
                raise OverBudget(reason, account.key, call.path)
            case Refused():
                exact, is_exact = await candidate.bound(exact=True), True
                bound = exact if exact.input < bound.input else bound
            case Paused(seconds):
                if not seconds:
                    await _free_abandoned_holds(walk.db)
                return obstacle
            case _:
                if pause == _LONGEST_POLL:
                    await _free_abandoned_holds(walk.db)
                await walk.host.pause(pause * random.uniform(0.5, 1.5))
                pause = min(pause * 2, _LONGEST_POLL)


async def _free_abandoned_holds(db: Database) -> None:
    if may_judge_others(db):
        await db.retry_forever(calls.book_abandoned_holds)


def _record_cost(call: Node, cost: int | None) -> None:
    call.open_hold, call.ended_at = None, time.time()
    call.cost, call.estimated = (call.hold, True) if cost is None else (cost, False)


async def _settle(
    scope: Scope, call: Node, cost: int | None, report: Callable[[Connection], None] | None
) -> None:
    _record_cost(call, cost)
    events = await scope.walk.write(calls.close_call, call, report)
    if events is None:
        raise Stopped
    scope.publish(*events)
    if any(isinstance(event, ThresholdCrossed) for event in events):
        scope.walk.dispatcher.wake()


def _lacks_money(account: Account) -> bool:
    return not account.frozen and (account.max_calls is None or account.calls < account.max_calls)


def _refusal(account: Account, call: Node, margin: Margin, can_shrink: bool) -> str:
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
    advice = f"{fix}, or lower max_tokens." if can_shrink else f"{fix}."
    if margin != NO_MARGIN:
        advice += (
            " The model's server has billed more than expected, so its holds are larger. If that "
            "was a fault which is now mended, run `tenuto budgets clear-margins`."
        )
    return (
        f"{holder} has {left} of {whole} left, and the next call to {call.model} could cost up "
        f"to {needed}. {advice}"
    )
