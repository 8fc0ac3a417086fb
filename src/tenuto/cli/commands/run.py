"""`tenuto run` and `tenuto retry`."""

from typing import Annotated

from typer import Argument, Option, Typer

from tenuto.cli.options import App, AsJson, MaxCalls, ModelName, RunId, Target, Usd


def register(app: Typer) -> None:
    app.command()(run)
    app.command()(retry)


def run(
    target: Target,
    input: Annotated[
        str | None,
        Argument(metavar="[INPUT]", help="Text, or JSON for typed input. - reads standard input."),
    ] = None,
    id: Annotated[
        str | None,
        Option("--id", metavar="ID", help="Name the run. The same id again continues it."),
    ] = None,
    budget: Usd = None,
    max_calls: MaxCalls = None,
    model: ModelName = None,
    attach: Annotated[
        list[str] | None,
        Option(metavar="[FIELD=]FILE", help="Add an image or document. May be repeated."),
    ] = None,
    meta: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Label the run. May be repeated.")
    ] = None,
    as_json: AsJson = False,
    events: Annotated[
        bool, Option("--events", help="Print each event as it comes, as JSON Lines.")
    ] = False,
) -> None:
    """Run an agent or workflow, and print its answer."""
    import secrets
    import sys

    from tenuto.cli import runner
    from tenuto.cli.input import budget_of, input_for, pairs_of, text_of
    from tenuto.cli.render.console import note
    from tenuto.cli.render.progress import Display
    from tenuto.cli.render.text import plain_json
    from tenuto.cli.runner import find_definition, prepare_models, saved_record, watch
    from tenuto.events import EVENTS, Event, RunResumed, RunStarted
    from tenuto.runs.launch import RunOptions

    run_id = secrets.token_hex(8) if id is None else id
    options = RunOptions(
        id=run_id,
        budget=budget_of(budget, max_calls),
        model=model,
        metadata=pairs_of(meta, "--meta"),
    )
    definition = find_definition(target)
    given = input_for(definition, text_of(input), attach or ())
    saved = saved_record(run_id)
    if given is not None or saved is None:
        definition.accept(given)  # Before a model is downloaded.
    prepare_models(definition, model or (saved.options.get("model") if saved else None))
    if saved and options["budget"] and saved.status != "completed":
        note(f"Run {run_id} keeps the budget that it has. `tenuto retry` changes it.", "yellow")
    address = runner.address_of(run_id, [target.rpartition(":")[0]])
    display, results = Display(definition.name), sys.stdout

    def report(event: Event) -> None:
        if events:
            print(plain_json(EVENTS.dump(event)), file=results, flush=True)
        if isinstance(event, RunStarted | RunResumed):
            display.say(f"Run {run_id} {event.type}")
        display.add(event)

    try:
        with display.showing(live=not events):
            ended = watch(definition, given, options, report)
    except KeyboardInterrupt:
        runner.note_interruption(address)
        raise
    if events:
        runner.check(ended, address)
    else:
        runner.conclude(ended, address, as_json=as_json)


def retry(
    id: RunId,
    app: App = None,
    budget: Usd = None,
    max_calls: MaxCalls = None,
    as_json: AsJson = False,
) -> None:
    """Go on from a failure, a crash or Ctrl-C."""
    from tenuto.cli.input import budget_of
    from tenuto.cli.runner import change

    caps = budget_of(budget, max_calls)
    change(id, app, lambda run, now: run.retry_sync(budget=caps, proceed=now), as_json=as_json)
