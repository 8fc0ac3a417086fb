"""An operator's view of the shared budgets, and their overrides."""

import re
from typing import Any

from sqlalchemy import Connection, select, update

from tenuto.errors import InputError
from tenuto.journal.db.tables import budgets
from tenuto.journal.ledger.accounts import Account, account_of, shared_key

_OF_AN_EVAL = re.compile("eval-[0-9a-f]{16}")


def every(conn: Connection, evals: bool = False) -> list[Account]:
    shared = select(budgets).where(budgets.c.run_id.is_(None)).order_by(budgets.c.name)
    return [
        account_of(row)
        for row in conn.execute(shared)
        if evals or not _OF_AN_EVAL.fullmatch(row.name)
    ]


def change(conn: Connection, /, name: str, **values: Any) -> Account:
    changed = update(budgets).where(budgets.c.key == shared_key(name)).values(values)
    if row := conn.execute(changed.returning(budgets)).first():
        return account_of(row)
    known = ", ".join(account.name or "" for account in every(conn)[:20]) or "none yet"
    raise InputError(f"No run has named a shared budget {name!r}. There are: {known}.")
