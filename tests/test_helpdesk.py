"""The Django example, run as its docstring says, keeps its customers apart through a crash."""

import os
import re
import socket
import subprocess
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import httpx2
import pytest

from tenuto import budgets, conversations, runs
from tests.support.forking import ROOT, python
from tests.support.processes import Process, until
from tests.support.provider_server import Say
from tests.support.provider_server.billing import settle
from tests.support.workers import WorkerProcess

pytestmark = pytest.mark.sqlite_only

PLANS = {"acme": "pro", "globex": "basic", "initech": "pro"}
NAME = re.compile("|".join(PLANS))
NEVER = "0 0 29 2 *"


def key_of(name):
    return f"sk-ant-{name}-0123456789"


class Provider:
    """Reads the tickets, refunds the first if asked and able, and repeats what it has read."""

    def __init__(self):
        self.is_stalling = True
        self.billed, self.lost = Counter(), Counter()

    def __call__(self, seen):
        name = payer(seen)
        last = seen.messages[-1]
        if not last.results:
            said = Say(calls=[("list_tickets", {})])
        elif last.results[0].name == "list_tickets" and "refund" in seen.tools and seen.turn == 2:
            [id] = re.findall(r'"id": ?(\d+)', last.results[0].content)
            said = Say(calls=[("refund", {"ticket_id": int(id)})])
        else:
            said = Say(f"I read {seen.tool_results[0].content}")
        said.hang = self.is_stalling and bool(last.results)
        (self.lost if said.hang else self.billed)[name] += settle(seen, said, (0, 0)).price
        return said


def payer(seen):
    return {f"Bearer {key_of(name)}": name for name in PLANS}[seen.headers["authorization"]]


@dataclass
class Customer:
    name: str
    http: httpx2.Client

    def call(self, method, path, **form):
        response = self.http.request(method, path, data=form)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def send(self, text):
        return self.call("POST", "/messages", thread="1", text=f"{self.name} says: {text}")["id"]

    async def settled(self, run_id):
        """The run, once it has ended or needs an answer."""
        busy = "queued", "running"
        await until(lambda: self.call("GET", f"/runs/{run_id}")["status"] not in busy)
        return self.call("GET", f"/runs/{run_id}")

    def digests(self):
        listed = self.call("GET", "/runs")["runs"]
        return [r["id"] for r in listed if (r["name"], r["status"]) == ("digest", "completed")]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
async def customers(server, tmp_path, monkeypatch):
    """Three who have signed up with Django's own server, and have a ticket each."""
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "examples.helpdesk.settings")
    monkeypatch.setenv("HELPDESK_DATABASE", str(tmp_path / "helpdesk.db"))
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "django.log"
    with log.open("wb") as output:
        options = {"cwd": ROOT, "stdout": output, "stderr": subprocess.STDOUT}
        migration = python("-m", "django", "migrate", "--run-syncdb", **options)
        assert migration.wait() == 0, log.read_text()
        web = Process(python("-m", "django", "runserver", port, "--noreload", **options), log)

    found = []
    try:
        await web.reaches(lambda: is_listening(port))
        for name, plan in PLANS.items():
            http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60)
            found.append(Customer(name, http))
            form = {"name": name, "api_key": key_of(name), "plan": plan}
            token = http.post("/signup", data=form).raise_for_status().text
            http.headers["authorization"] = f"Bearer {token}"
            found[-1].call("POST", "/tickets", text=f"A kettle from {name} leaks.")
        yield found
    finally:
        web.kill()
        for customer in found:
            customer.http.close()


@pytest.fixture
def start_worker(tmp_path):
    started = []

    def start(cron):
        log = tmp_path / f"worker-{len(started)}.log"
        env = {"HELPDESK_DIGEST_CRON": cron, "TENUTO_LEASE_SECONDS": "2"}
        started.append(WorkerProcess("examples.helpdesk.worker", log, fresh=False, **env))
        return started[-1]

    yield start
    for worker in started:
        worker.destroy()


def text_of(database):
    """All of a SQLite database's files. Closing one drops this process's locks, so `cat` reads."""
    files = database.parent.glob(f"{database.name}*")
    return subprocess.check_output(["cat", *files]).decode(errors="replace")


async def test_nothing_crosses_between_customers(customers, server, start_worker, tmp_path):
    acme, globex, initech = customers
    server.respond = provider = Provider()
    journal = Path(os.environ["TENUTO_DATABASE_URL"].removeprefix("sqlite:///"))

    # The worker dies with a call in flight for each customer.
    worker = start_worker(NEVER)
    first = {customer.name: customer.send("Refund it.") for customer in customers}
    await until(lambda: worker.is_ready and len(provider.lost) == 3)
    worker.destroy()
    provider.is_stalling = False
    worker = start_worker("*/3 * * * * *")

    # Only its own customer can read or approve a run, and a plan without refunds never waits.
    assert (await globex.settled(first["globex"]))["status"] == "completed"
    for owner, other in (acme, initech), (initech, globex):
        path = f"/runs/{first[owner.name]}"
        [wait] = (await owner.settled(first[owner.name]))["waits"]
        assert other.http.get(path).status_code == 404
        assert other.http.post(f"{path}/approve", data={"wait": wait["id"]}).status_code == 404
        assert owner.http.get(path, headers={"authorization": "Bearer x"}).status_code == 403
        owner.call("POST", f"{path}/approve", wait=wait["id"])

    # All three use the thread "1", and each gets a nightly digest.
    second = {customer.name: customer.send("Is it done?") for customer in customers}
    for customer in customers:
        [digest, *_] = await until(customer.digests)
        for run_id in first[customer.name], second[customer.name], digest:
            answer = (await customer.settled(run_id))["answer"]
            assert NAME.findall(answer) == [customer.name]
    worker.terminate()
    assert await worker.ended() == 0, worker.output

    for seen in server.requests:
        name, is_digest = payer(seen), "daily report" in seen.instructions
        assert set(NAME.findall(str(seen.body))) == {name}
        assert ("refund" in seen.tools) == (PLANS[name] == "pro" and not is_digest)
    last = {payer(seen): seen for seen in server.requests if "support team" in seen.instructions}
    for name, seen in last.items():
        asked = [message.text for message in seen.messages if "says" in message.text]
        assert asked == [f"{name} says: Refund it.", f"{name} says: Is it done?"]
        is_refunded = "true" in seen.tool_results[-1].content
        assert is_refunded == (PLANS[name] == "pro")

    # Each pays for its own calls, and the one that was lost is booked as an estimate.
    assert provider.billed.total() + provider.lost.total() == server.bill
    shared = await budgets.list()
    for customer, budget in zip(customers, shared, strict=True):
        days = customer.call("GET", "/account")["usd_by_day"]
        assert sum(map(Decimal, days.values())) == budget.spent
        assert budget.spent - budget.estimated == provider.billed[customer.name]
        assert budget.estimated >= provider.lost[customer.name] > 0
        assert (budget.per, budget.cap) == ("month", 20)

    assert set(NAME.findall(text_of(journal))) == set(PLANS)
    assert "sk-ant" not in text_of(journal)

    # A customer leaves with a message still queued.
    acme.send("Goodbye.")
    total = await budgets.costs()
    acme.call("DELETE", "/account")

    for database in journal, tmp_path / "helpdesk.db":
        assert set(NAME.findall(text_of(database))) == {"globex", "initech"}
    assert acme.http.get("/runs").status_code == 403
    assert (await budgets.list(), await budgets.costs()) == (shared[1:], total)
    assert [each.turns for each in await conversations.list()] == [2, 2]
    for customer in globex, initech:
        assert customer.name in (await runs.load(second[customer.name])).output
