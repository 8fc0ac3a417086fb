"""Every example runs as a script, with its model from TENUTO_MODEL alone."""

import io
import runpy
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest

from tenuto import configure, runs
from tenuto.inspection import check
from tenuto.runs.definition import Definition
from tests.support import generic
from tests.support.provider_server import MODELS, Say
from tests.support.web import data_of, serving_app

pytestmark = pytest.mark.sqlite_only

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "chaining": (3, "plausible answer"),
    "classify_tickets": (1, "card_arrival"),
    "contract_sign_off": (3, "Signed and filed."),
    "debate": (3, "Verdict: example"),
    "evaluator_loop": (2, "Draft 1 scored 1"),
    "orchestrator": (6, "It took 6 calls"),
    "parallel_review": (4, "plausible answer"),
    "routing": (3, "Sent to: billing"),
    "runaway": (6, "Stopped after 6 calls"),
}


SCRIPTS = sorted(
    set(EXAMPLES.glob("*.py"))
    - {EXAMPLES / f"{n}.py" for n in ("airline_desk", "researcher", "sql_writer", "support_app")}
)


@pytest.mark.parametrize("file", SCRIPTS, ids=lambda file: file.stem)
def test_an_example_runs_within_its_estimate(file, server, monkeypatch, capsys):
    monkeypatch.setenv("TENUTO_MODEL", MODELS["anthropic"])
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    configure()
    server.respond = generic.respond

    names = runpy.run_path(str(file), run_name="__main__")

    calls, printed = EXPECTED[file.stem]
    assert printed in capsys.readouterr().out
    assert len(server.requests) == calls
    [run] = runs.list_sync()
    [root] = (d for d in names.values() if isinstance(d, Definition) and d.name == run.name)
    worst = root.estimate()
    assert (worst.unseen, worst.calls >= calls, worst.usd >= server.bill) == ((), True, True)
    assert [finding.code for finding in check(root)] == (
        ["cycle"] if "runaway" in file.name else []
    )


def test_the_sql_writer_is_told_what_sqlite_refuses(server, capsys):
    good = "SELECT customer, sum(cents) FROM orders GROUP BY 1 ORDER BY 2 DESC LIMIT 1"
    tries = ["SELECT total FROM orders", "DELETE FROM orders", good]
    configure(model=MODELS["anthropic"])
    server.respond = lambda seen: Say(output={"sql": tries[seen.turn - 1], "explanation": "So."})

    runpy.run_path(str(EXAMPLES / "sql_writer.py"), run_name="__main__")

    assert "[('Ana', 5700)]\nIt took 3 tries" in capsys.readouterr().out
    told = [result.content for result in server.requests[-1].tool_results]
    assert ("no such column: total" in told[0], "not authorized" in told[1]) == (True, True)


def test_the_researcher_answers_within_its_budget_though_it_would_search_for_ever(server, capsys):
    def respond(seen):
        if not seen.tools_allowed:
            return "A fermata is longer."
        note = "take_note", {"fact": "It is held.", "url": "terms/tenuto"}
        return Say(calls=[("search", {"query": "tenuto"}) if seen.turn % 2 else note])

    configure(model=MODELS["anthropic"])
    server.respond = respond

    run = runpy.run_path(str(EXAMPLES / "researcher.py"), run_name="__main__")["run"]

    printed = capsys.readouterr().out
    assert printed.startswith("A fermata is longer.\n- It is held. (terms/tenuto)")
    assert "The money ran low." in printed
    searches = sum(use.name == "search" and not use.is_error for use in run.tool_results)
    assert run.cost == server.bill + searches * Decimal("0.01") <= Decimal("0.08")


def test_the_airline_desk_hands_over_and_changes_a_seat_once_approved(server, monkeypatch, capsys):
    script = [
        Say(calls=[("transfer_to_seating", {})]),
        Say(calls=[("change_seat", {"seat": "14A"})]),
        "You are in 14A.",
        "It is.",
        Say(calls=[("transfer_to_desk", {})]),
        Say(calls=[("transfer_to_questions", {})]),
        Say(calls=[("policy", {"topic": "bags"})]),
    ]
    server.respond = lambda seen: script.pop(0) if script else seen.tool_results[-1].content
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    configure(model=MODELS["anthropic"])

    names = runpy.run_path(str(EXAMPLES / "airline_desk.py"), run_name="__main__")

    printed = capsys.readouterr().out
    for line in "Allow change_seat", "seating: It is.", "questions: One bag of up to 23 kg":
        assert line in printed
    assert (names["SEATS"]["Ana"], check(names["desk"])) == ("14A", [])


async def test_the_support_app_searches_delegates_and_refunds_once_staff_approve(
    server, fake, monkeypatch
):
    def respond(seen):
        if "refund" in seen.tools and not seen.tool_results:
            return Say(calls=[("refund", {"order_id": 4471})])
        return generic.respond(seen)

    monkeypatch.setenv("STAFF_TOKEN", "staff-secret")
    configure(model=MODELS["anthropic"])
    fake.embeddings()
    server.respond = respond
    names = runpy.run_path(str(EXAMPLES / "support_app.py"))
    message = {"role": "user", "parts": [{"type": "text", "text": "Refund 4471."}]}
    staff = {"authorization": "Bearer staff-secret"}

    async with (
        serving_app(names["app"]) as url,
        httpx2.AsyncClient(base_url=url, timeout=60) as http,
    ):
        await http.get("/chat")
        chunks = [c async for c in data_of(await http.post("/chat", json={"messages": [message]}))]
        assert (
            await http.get("/refunds", headers={"authorization": "Bearer x"})
        ).status_code == 403
        [wait] = (await http.get("/refunds", headers=staff)).json()
        assert not names["ORDERS"][4471]["refunded"]
        await http.post(f"/refunds/{wait['run_id']}/{wait['id']}?approved=true", headers=staff)
        history = (await http.get("/chat")).json()

    assert {"type": "data-waiting", "data": ["refund"]} in chunks
    assert names["ORDERS"][4471]["refunded"]
    assert history[-1]["parts"][-1]["text"] == "Here is a plausible answer."
    assert (await runs.load(wait["run_id"])).citations
    assert len((EXAMPLES / "support_app.py").read_text().splitlines()) < 100
