"""Real processes, killed, stopped and interrupted."""

import os
import signal
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest
from sqlalchemy import update

from tenuto import Agent, Budget, BudgetExceeded, Context, Usage, tool
from tenuto.journal.database import database
from tenuto.journal.db.tables import owners
from tenuto.messages import Reply, Text
from tenuto.testing import FakeModel, call
from tests.support.ledger import (
    CENT,
    CENT_A_TOKEN,
    assert_nothing_held,
    costing,
    set_shared,
    shared,
)
from tests.support.processes import spawned, until
from tests.support.provider_server import MODELS, Say

NAMES = ["ana", "ben", "cy"]
TEAM = Budget(1, name="team")


def search(page: int) -> str:
    return f"Page {page}."


def research_team():
    children = [Agent(name, model=MODELS["chat"], tools=[search]) for name in NAMES]
    return Agent("lead", model=MODELS["chat"], tools=children)


async def research():
    return await research_team().run("lead", id="r")


async def test_after_a_kill_only_the_call_in_flight_is_sent_again(server):
    def sent():
        return Counter((seen.prompt, seen.turn) for seen in server.requests)

    def respond(seen):
        if seen.prompt == "lead" and seen.turn == 1:
            return Say(calls=[(name, {"task": name}) for name in NAMES])
        if seen.prompt != "lead" and seen.turn < 3:
            return Say(calls=[("search", {"page": seen.turn})])
        return Say(f"From {seen.prompt}.", hang=seen.prompt == "ben" and sent()["ben", 3] == 1)

    async def only_ben_is_left():
        if not sent()["ben", 3]:
            return False
        done = (await research_team().load("r")).tool_results
        return {"ana", "cy"} <= {use.name for use in done}

    server.respond = respond
    with spawned(research, lease_seconds=1) as process:
        await process.reaches(only_ben_is_left)
    run = await research()

    assert run.output == "From lead."
    assert len(sent()) == 11
    assert {key: times for key, times in sent().items() if times > 1} == {("ben", 3): 2}
    results = [result.content for result in server.requests[-1].tool_results]
    assert results == [f"From {name}." for name in NAMES]
    assert run.cost > server.bill > run.cost - run.estimated_cost
    await assert_nothing_held()


def payer(log, idempotent=False):
    """Its process dies the first time that it pays."""

    @tool(idempotent=idempotent)
    def pay(ctx: Context) -> str:
        with Path(log).open("a") as file:
            print(ctx.idempotency_key, file=file)
        if len(Path(log).read_text().split()) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return "Paid."

    def reply(request):
        return call(pay) if len(request.messages) == 1 else request.messages[-1].content

    return Agent("payer", model=FakeModel(reply), tools=[pay])


async def pay(log, idempotent):
    return await payer(log, idempotent).run("Go", id="r")


@pytest.mark.parametrize("remedy", ["rerun", "supply", "idempotent"])
async def test_a_kill_inside_a_tool_waits_for_a_person_unless_it_is_idempotent(tmp_path, remedy):
    log = tmp_path / "log"
    with spawned(pay, str(log), remedy == "idempotent", lease_seconds=0.5) as process:
        assert await process.ended() == -signal.SIGKILL, process.output
    run = await pay(log, remedy == "idempotent")
    if remedy != "idempotent":
        assert [(wait.kind, wait.name) for wait in run.waits] == [("outcome", "pay")]
        assert len(log.read_text().split()) == 1
        run = await (run.rerun() if remedy == "rerun" else run.supply(result="By hand."))

    keys = log.read_text().split()
    assert (run.output, len(keys)) == (("By hand.", 1) if remedy == "supply" else ("Paid.", 2))
    assert len(set(keys)) == 1


def spender(reply):
    return Agent("spender", model=FakeModel(reply, price=CENT_A_TOKEN), max_tokens=60)


def spend_when_told(go):
    async def reply(request):
        print("Sent.", flush=True)
        await until(Path(go).exists)
        return costing(5)

    return spender(reply).run_sync("Go", id="r", budget=[TEAM]).cost


async def test_a_killed_scripts_hold_is_booked_by_the_caller_that_it_blocks(tmp_path):
    with spawned(spend_when_told, str(tmp_path / "never"), lease_seconds=0.5) as process:
        await process.reaches(lambda: "Sent." in process.output)
    with pytest.raises(BudgetExceeded, match=r"\$0.40 of \$1.00 left"):
        await spender(costing(1)).run("Go", budget=TEAM)
    assert (await shared("team")).estimated == 60 * CENT
    await assert_nothing_held()


async def test_a_stalled_process_that_wakes_can_only_correct_the_ledger(tmp_path):
    def stall(conn):
        # Within a write of our own, so that it cannot be stopped while it holds SQLite's lock.
        conn.execute(update(owners).values(alive_until=0))
        process.popen.send_signal(signal.SIGSTOP)
        os.waitpid(process.popen.pid, os.WUNTRACED)

    # A fresh interpreter is this process's own child, as `waitpid` needs.
    with spawned(spend_when_told, str(tmp_path / "go"), lease_seconds=3600, fresh=True) as process:
        await process.reaches(lambda: "Sent." in process.output)
        await database().write(stall)
        await set_shared("team", stored_cap=200 * CENT)
        run = await spender(Reply((Text("Mine."),), usage=Usage(1, 1))).run(id="r")
        assert (run.cost, run.estimated_cost) == (Decimal("0.61"), Decimal("0.60"))

        (tmp_path / "go").touch()
        process.popen.send_signal(signal.SIGCONT)
        assert await process.result() == "0.06"
    run, team = await run.refresh(), await shared("team")
    assert (run.output, run.text, run.estimated_cost) == ("Mine.", "Mine.", 0)
    assert (team.spent, team.estimated, team.held) == (6 * CENT, 0, 0)


async def test_ctrl_c_settles_the_hold_and_frees_the_run_at_once(tmp_path):
    with spawned(spend_when_told, str(tmp_path / "never"), lease_seconds=3600) as process:
        await process.reaches(lambda: "Sent." in process.output)
        process.popen.send_signal(signal.SIGINT)
        await process.ended()
        assert process.output.rstrip().endswith("KeyboardInterrupt")
    await assert_nothing_held()
    await set_shared("team", stored_cap=200 * CENT)
    assert (await spender(costing(1)).run(id="r")).cost == Decimal("0.61")
