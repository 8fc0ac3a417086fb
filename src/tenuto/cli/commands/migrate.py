"""`tenuto migrate`."""

import typer


def register(app: typer.Typer) -> None:
    app.command()(migrate)


def migrate() -> None:
    """Create or upgrade Tenuto's tables."""
    from tenuto.cli.text import plain
    from tenuto.engine.client import connect
    from tenuto.journal.database import database
    from tenuto.journal.engines import printable
    from tenuto.journal.migrations import known_versions

    db = database()
    connect(db)
    print(plain(f"{printable(db.url)} is at schema version {known_versions()[-1]}."))
