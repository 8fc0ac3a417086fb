"""`tenuto chat`."""

from typing import Annotated

from typer import Option, Typer

from tenuto.cli.options import By, ModelName, Target, usd_option


def register(app: Typer) -> None:
    app.command()(chat)


def chat(
    target: Target,
    conversation: Annotated[
        str | None, Option(metavar="ID", help="Continue this conversation. Default: a new one.")
    ] = None,
    budget: Annotated[
        str | None, usd_option("--budget", "The most that the whole conversation may cost.")
    ] = None,
    model: ModelName = None,
    by: By = None,
) -> None:
    """Talk to an agent, and approve its tool calls as they come."""
    import secrets

    from tenuto.cli.chat import Chat
    from tenuto.cli.input import budget_of
    from tenuto.cli.runner import find_definition

    conversation = conversation or f"chat-{secrets.token_hex(4)}"
    shared = budget_of(budget, name=f"conversation:{conversation}")
    Chat(find_definition(target), target, conversation, budget=shared, model=model, by=by).talk()
