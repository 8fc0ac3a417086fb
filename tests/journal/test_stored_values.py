"""A run that 0.1.0 saved, as plain JSON alone, goes on with the values that it had then."""

import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from tenuto import configure, runs
from tests.journal.stored.claims.app import Defer, Pay, Refuse, claims, paid

pytestmark = pytest.mark.sqlite_only


async def test_a_waiting_run_with_unions_and_unannotated_outputs_goes_on(tmp_path):
    stored = Path(__file__).parent / "stored" / "claims" / "0.1.0.db"
    configure(database_url=f"sqlite:///{shutil.copy(stored, tmp_path)}")
    paid.clear()
    amount = Decimal("12.50")

    run = await (await (await claims.load("claim")).approve()).resume(Defer(reason="more"))

    assert run.outputs == {
        "rule": Refuse(reason="late"),
        "assessor": Pay(amount=amount),
        "rates": {"1": "10"},
        "settled": [["Written.", "Filed.", Pay(amount=amount)]],
        "appeal": Pay(amount=Decimal(3)),
        "review": Defer(reason="more"),
    }
    assert (paid, run.usage.calls, len(await runs.list())) == ([amount], 2, 2)
