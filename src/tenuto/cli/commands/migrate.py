"""`tenuto migrate`."""

import typer


def register(app: typer.Typer) -> None:
    app.command()(migrate)


def migrate() -> None:
    """Create or upgrade Tenuto's tables."""
    from tenuto.cli.render.text import database_address, plain
    from tenuto.engine.client import connect
    from tenuto.journal.database import database
    from tenuto.journal.migrations import known_versions

    connect(database())
    print(plain(f"{database_address()} is at schema version {known_versions()[-1]}."))
