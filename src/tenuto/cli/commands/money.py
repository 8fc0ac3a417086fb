"""`tenuto budgets` and `tenuto costs`."""

import getpass
from contextlib import suppress
from dataclasses import astuple
from datetime import UTC, date
from decimal import Decimal
from typing import Annotated, Literal

import typer

import tenuto
from tenuto.cli.options import AddedCalls, AddedUsd, AsJson, By, without_dollar_sign

Name = Annotated[str, typer.Argument(metavar="NAME", help="A shared budget's name.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="From the UTC day of this date or age (7d).")
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(rich_markup_mode=None)
    group.callback(invoke_without_command=True)(budgets)
    group.command("raise")(raise_cap)
    for command in (top_up, reset, freeze, unfreeze, settle, settlements, clear_margins):
        group.command()(command)
    app.add_typer(group, name="budgets")
    app.command()(costs)


def budgets(context: typer.Context, as_json: AsJson = False) -> None:
    """Show the shared budgets, raise, top up or freeze one, or settle its estimates."""
    if context.invoked_subcommand is None:
        _show_budgets(as_json=as_json)


def raise_cap(
    name: Name, usd: Annotated[str, typer.Argument(metavar="USD", parser=without_dollar_sign)]
) -> None:
    """Store a new cap, higher or lower. It wins over the figure in code."""
    _show_budgets(tenuto.budgets.set_cap_sync(name, usd).name)


def top_up(name: Name, usd: AddedUsd, calls: AddedCalls = 0, by: By = None) -> None:
    """Add to a budget, for its current day or month. The runs that wait for it are woken."""
    _show_budgets(tenuto.budgets.top_up_sync(name, usd, calls=calls, by=by).name)


def reset(name: Name) -> None:
    """Go back to the cap in code. What was spent stays spent."""
    _show_budgets(tenuto.budgets.set_cap_sync(name, None).name)


def freeze(name: Name) -> None:
    """Refuse every further call against a budget, in all processes."""
    _show_budgets(tenuto.budgets.freeze_sync(name).name)


def unfreeze(name: Name) -> None:
    """Allow calls again. Runs that the freeze failed need `tenuto retry`."""
    _show_budgets(tenuto.budgets.unfreeze_sync(name).name)


def settle(
    name: Name,
    usd: Annotated[
        str,
        typer.Argument(
            metavar="USD",
            parser=without_dollar_sign,
            help="What was billed for the calls of unknown price alone.",
        ),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only the calls to this model.")
    ] = None,
    since: Since = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Up to the UTC day of this date or age.")
    ] = None,
    by: By = None,
) -> None:
    """Replace estimates with what an invoice shows. By default, those of the current period."""
    done = tenuto.budgets.settle_sync(
        name,
        usd,
        by=by or getpass.getuser(),
        model=model,
        since=_day(since, "--since"),
        until=_day(until, "--until"),
    )
    _show_settlements([done])
    _show_budgets(done.budget)


def settlements(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="Only this budget's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show who has settled which estimates."""
    from tenuto.cli.render.console import note, print_json

    found = tenuto.budgets.settlements_sync(name)
    if as_json:
        print_json(found)
    elif found:
        _show_settlements(found)
    else:
        note("No estimates have been settled.")


def clear_margins() -> None:
    """Stop adding to holds for what servers have billed past them."""
    typer.echo(f"Margins cleared: {tenuto.budgets.clear_margins_sync()}.")


def costs(
    by: Annotated[
        Literal["agent", "model", "workflow", "day"], typer.Option(help="What to group by.")
    ] = "model",
    since: Since = None,
    as_json: AsJson = False,
) -> None:
    """Show where the money went."""
    from tenuto.cli.render.console import note, print_json, show, table

    totals = tenuto.budgets.costs_sync(by, since=_day(since, "--since"))
    if as_json:
        print_json(totals)
    elif not totals:
        note("No model calls yet.")
    else:
        figures = ["Cost", "Estimated", "Calls", "Tokens in", "Tokens out"]
        rows = [astuple(each) for each in totals]
        total = ("Total", *map(sum, list(zip(*rows, strict=True))[1:]))
        cells = [[str(label), *map(_figure, values)] for label, *values in (*rows, total)]
        show(table([by.capitalize(), *figures], cells, right=figures))


def _day(text: str | None, option: str) -> date | None:
    from tenuto.cli.input import parse_time

    if not text:
        return None
    with suppress(ValueError):  # A plain date is that UTC day, whatever the local zone.
        return date.fromisoformat(text.strip())
    return parse_time(text, option).astimezone(UTC).date()


def _show_settlements(found: "list[tenuto.budgets.Settlement]") -> None:
    from tenuto.cli.render.console import show, table

    figures = ["Calls", "Estimated", "Billed"]
    rows = [
        [
            f"{each.at:%Y-%m-%d %H:%M}",
            each.budget,
            each.model or "all",
            each.by,
            *map(_figure, (each.calls, each.estimated, each.cost)),
        ]
        for each in found
    ]
    show(table(["Settled (UTC)", "Budget", "Model", "By", *figures], rows, right=figures))


def _show_budgets(name: str | None = None, *, as_json: bool = False) -> None:
    from tenuto.cli.render.console import note, print_json, show, table

    listed = tenuto.budgets.list_sync(evals=name is not None)
    found = [budget for budget in listed if name in (None, budget.name)]
    if as_json:
        print_json(found)
    elif not found:
        note('No shared budgets yet. A run makes one with budget=Budget(usd=100, name="team").')
    else:
        figures = ["Cap", "Spent", "Estimated", "Held", "Left", "Calls"]
        rows = [
            [
                each.name,
                each.per,
                *map(_figure, (each.cap, each.spent, each.estimated, each.held, each.left)),
                _figure(each.calls) + (f" of {each.max_calls:,}" if each.max_calls else ""),
                "frozen" if each.frozen else "stored cap" if each.is_overridden else "",
            ]
            for each in found
        ]
        show(table(["Name", "Per", *figures, ""], rows, right=figures))


def _figure(value: object) -> str:
    from tenuto.pricing import format_usd

    return (
        "-" if value is None else format_usd(value) if isinstance(value, Decimal) else f"{value:,}"
    )
