"""Where the money went, and how the shared budgets stand."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from starlette.requests import Request
from starlette.responses import Response

from tenuto import budgets
from tenuto.budgets import SharedBudget, Spending
from tenuto.errors import InputError
from tenuto.web.dashboard.rendering import count_parameter, page, paginate

_PERIODS = (7, 30, 90)
_MOST_BARS = 8
_BUDGETS_PER_PAGE = 20


async def show(request: Request) -> Response:
    length, offset = count_parameter(request, "days", 30), count_parameter(request, "offset")
    if length not in _PERIODS:
        raise InputError(f"The period is one of {', '.join(map(str, _PERIODS))} days.")
    today = datetime.now(UTC).date()
    dates = [today - timedelta(days=back) for back in reversed(range(length))]
    spent = {day.label: day for day in await budgets.costs("day", since=dates[0])}
    days = [spent.get(str(date)) or _sum(str(date), []) for date in dates]
    shared = sorted(await budgets.list(), key=_share_used, reverse=True)
    listed, links = paginate(shared[offset:], offset, _BUDGETS_PER_PAGE)
    by_model = await budgets.costs("model", since=dates[0])
    return await page(
        request,
        "spend.html",
        periods=_PERIODS,
        days=days,
        total=_sum("", days),
        model_cost=sum((each.cost for each in by_model if each.calls), Decimal(0)),
        ceiling=_round_up(max(day.cost for day in days)),
        breakdowns={
            "By agent": _largest(await budgets.costs("agent", since=dates[0])),
            "By model": _largest(by_model),
            "By entry point": _largest(await budgets.costs("workflow", since=dates[0])),
        },
        budgets=listed,
        **links,
    )


def _share_used(budget: SharedBudget) -> tuple[bool, Decimal]:
    return budget.frozen, (budget.spent + budget.held) / budget.cap if budget.cap else Decimal(0)


def _largest(costs: list[Spending]) -> list[Spending]:
    rest = costs[_MOST_BARS:]
    return [*costs[:_MOST_BARS], _sum(f"{len(rest)} others", rest)] if len(rest) > 1 else costs


def _sum(label: str, parts: Sequence[Spending]) -> Spending:
    return Spending(
        label,
        sum((part.cost for part in parts), Decimal(0)),
        sum((part.estimated for part in parts), Decimal(0)),
        sum(part.calls for part in parts),
        sum(part.input_tokens for part in parts),
        sum(part.output_tokens for part in parts),
    )


def _round_up(usd: Decimal) -> Decimal:
    """The top of a chart's axis, which halves to a round figure too."""
    unit = Decimal(10) ** usd.adjusted()
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= usd)
