"""`tenuto estimate`: the price before the run."""

from typing import Annotated

import typer

from tenuto.cli.options import AsJson, ModelName, Target, Usd, usd_option


def register(app: typer.Typer) -> None:
    app.command()(estimate)


def estimate(
    target: Target,
    input_tokens: Annotated[
        int, typer.Option(metavar="N", min=0, help="The size of the input.")
    ] = 2000,
    result_tokens: Annotated[
        int, typer.Option(metavar="N", min=0, help="The most that a tool or function returns.")
    ] = 2000,
    retries: Annotated[
        bool, typer.Option("--retries", help="Count every retry and failover as billed.")
    ] = False,
    max_usd: Annotated[
        str | None, usd_option("--max-usd", "Fail if the worst case costs more.")
    ] = None,
    max_calls: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Fail if it makes more model calls.")
    ] = None,
    model: ModelName = None,
    budget: Usd = None,
    as_json: AsJson = False,
) -> None:
    """Show the most that a run can cost. Sends nothing."""
    from tenuto.cli.render.console import print_json
    from tenuto.cli.render.text import plain
    from tenuto.cli.runner import find_definition
    from tenuto.errors import TenutoError
    from tenuto.pricing.money import dollars, format_usd

    limit = None if max_usd is None else dollars(max_usd, "--max-usd")
    worst = find_definition(target).estimate(
        input_tokens, result_tokens=result_tokens, retries=retries, model=model, budget=budget
    )
    if as_json:
        print_json(worst)
    else:
        print(plain(str(worst)))
    if limit is not None and worst.usd > limit:
        raise TenutoError(
            f"The worst case, {format_usd(worst.usd)}, is over --max-usd {format_usd(limit)}."
        )
    if max_calls is not None and worst.calls > max_calls:
        raise TenutoError(
            f"The worst case, {worst.calls:,} calls, is over --max-calls {max_calls:,}."
        )
