"""`tenuto show`."""

from typing import Annotated

from typer import Argument, Option, Typer

from tenuto.cli.options import AsJson, RunId


def register(app: Typer) -> None:
    app.command("show")(show_run)


def show_run(
    id: RunId,
    path: Annotated[
        str | None,
        Argument(metavar="[PATH]", help="One node in full, such as triage/turn:1. / is the root."),
    ] = None,
    attempt: Annotated[
        int | None, Option(metavar="N", min=1, help="Which attempt at PATH. Default: the last.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's tree, or exactly what one call sent and got."""
    from tenuto import runs
    from tenuto.cli.render.console import print_json, show
    from tenuto.cli.render.details import details, overview
    from tenuto.cli.render.summaries import node_record, run_record
    from tenuto.cli.render.tree import find_node, tree_table
    from tenuto.nodes import kinds, paths

    run = runs.load_sync(id)
    if path is None:
        if as_json:
            print_json({**run_record(run), "tree": run.tree and node_record(run.tree)})
        else:
            show(*overview(run))
        return
    node = find_node(run, path.strip(paths.SEPARATOR), attempt)
    is_call = node.kind == kinds.MODEL and node.node.refs
    request = run.request_sync(node.path, node.attempt) if is_call else None
    if as_json:
        print_json({**node_record(node), "request": request})
    else:
        show(tree_table(node), *details(node, request))
