"""The arguments and options that several commands share."""

from typing import Annotated, Any, Literal

from typer import Argument, Option


def without_dollar_sign(amount: str) -> str:
    return amount.removeprefix("$")


def usd_option(flag: str, help: str) -> Any:
    return Option(flag, metavar="USD", parser=without_dollar_sign, help=help)


Target = Annotated[
    str,
    Argument(metavar="MODULE:NAME", help="An agent or workflow. MODULE may be a .py file."),
]
RunId = Annotated[str, Argument(metavar="ID", help="The run's id.")]
App = Annotated[
    list[str] | None,
    Option(
        "--app",
        metavar="MODULE",
        help="Where your agents and workflows are defined. May be repeated. "
        "Default: TENUTO_APP, or app under [tool.tenuto] in pyproject.toml.",
    ),
]
Meta = Annotated[
    list[str] | None,
    Option("--meta", metavar="KEY=VALUE", help="Of runs with this metadata. May be repeated."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
ModelName = Annotated[
    str | None, Option("--model", metavar="NAME", help="Use this model for every agent.")
]
Usd = Annotated[str | None, usd_option("--budget", "The most that the run may cost in all.")]
MaxCalls = Annotated[
    int | None,
    Option("--max-calls", metavar="N", min=0, help="The most model calls that the run may make."),
]
WhenSpent = Annotated[
    Literal["fail", "answer", "wait"] | None,
    Option(help="What happens at the budget: fail, give a last answer, or wait for a top-up."),
]
AddedUsd = Annotated[
    str, Argument(metavar="USD", parser=without_dollar_sign, help="The dollars to add.")
]
AddedCalls = Annotated[
    int, Option("--calls", metavar="N", min=0, help="The model calls to add.", show_default=False)
]
By = Annotated[
    str | None,
    Option(
        "--by", metavar="NAME", envvar=["USER", "USERNAME"], help="Who does it, for the record."
    ),
]
