"""A SQL writer: SQLite plans each query, and one that it refuses goes back to the model.

TENUTO_MODEL=anthropic:claude-haiku-4-5 python examples/sql_writer.py
"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel

from tenuto import Agent, Context, Reask

SCHEMA = "CREATE TABLE orders (customer TEXT, cents INTEGER, placed_on DATE)"
ORDERS = [("Ana", 4200, "2026-03-01"), ("Ben", 900, "2026-03-02"), ("Ana", 1500, "2026-04-11")]
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


class Query(BaseModel):
    sql: str
    explanation: str


def select(file: Path, sql: str) -> list[tuple[object, ...]]:
    """Run a statement that only reads. SQLite refuses any other."""
    with closing(sqlite3.connect(file)) as db:
        db.set_authorizer(
            lambda act, *_: sqlite3.SQLITE_OK if act in READING else sqlite3.SQLITE_DENY
        )
        return db.execute(sql).fetchall()


def can_be_planned(ctx: Context[Path], query: Query) -> None:
    try:
        select(ctx.deps, f"EXPLAIN {query.sql}")
    except sqlite3.Error as error:
        raise Reask(f"Write one SELECT. SQLite says: {error}") from None


writer = Agent(
    "sql_writer",
    instructions=f"Answer the question with one SQLite query on this table: {SCHEMA}",
    output=Query,
    validate=can_be_planned,
    deps_type=Path,
    max_tokens=1024,
)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        shop = Path(folder, "shop.db")
        with closing(sqlite3.connect(shop)) as db, db:
            db.execute(SCHEMA)
            db.executemany("INSERT INTO orders VALUES (?, ?, ?)", ORDERS)
        run = writer.run_sync("Who has spent the most?", deps=shop, budget=0.05)
        print(run.output.sql, select(shop, run.output.sql), sep="\n")
        print(f"It took {run.usage.calls} tries and ${run.cost:.4f}.")
