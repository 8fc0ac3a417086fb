"""How long each page of the dashboard takes with 100,000 runs, and with runs of 5,000 calls.

    python benchmarks/dashboard.py [--database URL]

The long runs are real. The 100,000 are copies of three real ones, each with its own input.
A database that already holds them is used as it is. Exits with 1 if a page's median is over 300 ms.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time

import httpx2
from sqlalchemy import insert, select

import tenuto
from tenuto import Agent, Budget, Price, RunFailed, Workflow, runs, tool
from tenuto.evals.evaluation import evaluate
from tenuto.evals.history import list_evals
from tenuto.journal import tables
from tenuto.journal.blobs import Blob
from tenuto.journal.database import database
from tenuto.journal.spending import spending
from tenuto.messages import Reply, Text
from tenuto.testing import FakeModel, call
from tenuto.usage import Usage
from tenuto.web.dashboard import local

RUNS, CALLS, REPEATS, LIMIT_MS = 100_000, 5_000, 9, 300
YEAR = 365 * 86_400


def lookup() -> str:
    return "found"


@tool(approval=True)
def refund() -> str:
    return "paid"


def agent(name, its_tool, turns):
    def respond(request):
        part = call(its_tool) if len(request.messages) < 2 * turns - 1 else Text("Done.")
        return Reply((part,), usage=Usage(900, 60, calls=1))

    model = FakeModel(respond, price=Price(input=1, output=5))
    return Agent(name, model=model, tools=[its_tool], max_steps=turns)


async def fill():
    roomy = Budget(1000, calls=CALLS)
    wide = Workflow("wide").map(agent("reader", lookup, 2), max_items=CALLS, name="read")
    await wide.run([f"Page {n}" for n in range(CALLS // 2)], id="wide", budget=roomy)
    await agent("long", lookup, CALLS).run("Go on.", id="long", budget=roomy)
    model = FakeModel(lambda request: f"label {hash(request.messages[0].text) % 10}")
    cases = [(f"Case {n}", f"label {n % 10}") for n in range(200)]
    await evaluate(Agent("classifier", model=model), cases)

    support = agent("support", refund, 2)
    await (await support.run("Hello", id="completed")).approve(by="ana")
    await support.run("Hello", id="waiting")
    with contextlib.suppress(RunFailed):
        await support.run("Hello", id="failed", budget=0)
    for first in range(0, RUNS, 5_000):
        await database().write(copy_runs, range(first, first + 5_000))
    await database().write(add_a_year_of_spending)


def copy_runs(conn, numbers):
    owners = {tables.runs: "id", tables.nodes: "run_id", tables.budgets: "run_id"}
    originals = {
        (table, status): conn.execute(select(table).where(table.c[key] == status)).mappings().all()
        for table, key in owners.items()
        for status in ("completed", "waiting", "failed")
    }
    rows = {table: [] for table in (*owners, tables.blobs)}
    for number in numbers:
        status = {0: "waiting", 1: "failed"}.get(number % 50, "completed")
        id, at = f"ticket-{number}", time.time() - YEAR * (1 - number / RUNS)
        given = Blob.of(f"Order {number} came late. " + "Please tell me what happens now. " * 10)
        rows[tables.blobs].append({"hash": given.hash, "text": given.text, "used_at": at})
        changes = {
            tables.runs: {"id": id, "root_id": id, "input": given.hash, "created_at": at},
            tables.nodes: {"run_id": id, "part_id": id, "started_at": at},
            tables.budgets: {"run_id": id, "key": f"run:{id}"},
        }
        for table, changed in changes.items():
            rows[table] += ({**row, **changed} for row in originals[table, status])
    for table, copies in rows.items():
        conn.execute(insert(table), copies)


def add_a_year_of_spending(conn):
    days = (time.strftime("%F", time.gmtime(time.time() - n * 86_400)) for n in range(1, 366))
    sums = {"cost": 10**8, "estimated": 0, "calls": 30, "input_tokens": 9, "output_tokens": 9}
    rows = [
        {"day": day, "workflow": "support", "agent": f"agent_{n}", "model": "fake", **sums}
        for day in days
        for n in range(20)
    ]
    conn.execute(insert(spending), rows)


async def measure():
    if not await runs.list(limit=1):
        await fill()
    pages = {
        "Runs": "/",
        "Runs, half way down": f"/?before=ticket-{RUNS // 2}",
        "Runs, failed": "/?status=failed",
        "Runs, by name and status, none found": "/?name=support&status=cancelled",
        "Search, none found": "/?q=nowhere",
        "A small run": "/run?id=ticket-7",
        "2,500 agents of 2 calls": "/run?id=wide",
        "2,500 agents of 2 calls, the last call": "/run?id=wide&node=read/item:2499/turn:2",
        "One agent of 5,000 calls": "/run?id=long",
        "One agent of 5,000 calls, the last call": f"/run?id=long&node=turn:{CALLS}",
        "Inbox, 2,000 waiting": "/inbox",
        "Inbox, answered": "/inbox?tray=answered",
        "Spend, 90 days": "/spend?days=90",
        "Evals": "/evals",
        "An eval of 200 cases": f"/eval?id={(await list_evals())[0].id}",
    }
    with local.listen(0) as listener:
        access = local.LocalAccess("benchmark", listener.getsockname()[1], None)
        server = local.server(access, [])
        serving = asyncio.create_task(server.serve([listener]))
        print(f"{'Page':44}{'median':>8}{'slowest':>9}{'CPU':>6}  (ms)")
        async with httpx2.AsyncClient(base_url=access.address, timeout=60) as client:
            medians = [await time_page(client, *page) for page in pages.items()]
        server.should_exit = True
        await serving
    return max(medians) < LIMIT_MS


async def time_page(client, name, path):
    times, cpu = [], time.process_time()
    for _ in range(REPEATS):
        began = time.perf_counter()
        (await client.get(path)).raise_for_status()
        times.append((time.perf_counter() - began) * 1000)
    cpu, median = (time.process_time() - cpu) * 1000 / REPEATS, statistics.median(times)
    print(f"{name:44}{median:8.0f}{max(times):9.0f}{cpu:6.0f}", flush=True)
    return median


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", help="An empty database. Default: a temporary SQLite file.")
    with tempfile.TemporaryDirectory() as folder:
        tenuto.configure(database_url=parser.parse_args().database or f"sqlite:///{folder}/runs.db")
        sys.exit(0 if asyncio.run(measure()) else 1)
