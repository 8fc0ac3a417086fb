"""Multi-agent runs on three workers and PostgreSQL, through kills, a stall and a database crash.

    python -m benchmarks.chaos --runs 500 --kills 20 --seed 1

As many runs again share a budget that is far too small for them. The seed fixes the order of the
faults and the random pauses. Exits with 1 if a promise was broken.
"""

import argparse
import asyncio
import contextlib
import logging
import random
import signal
import sys
import time
from collections import Counter
from decimal import Decimal

import tenuto
from benchmarks.rig import Rig
from tenuto.runs.run import error_of
from tests.support.postgres import PASSWORD
from tests.support.workers import WorkerProcess, until

WORKERS = 3
CALLS_PER_RUN = 6
CAP_PER_RUN = Decimal("0.0002")
SPARE_CAP = Decimal("0.001")
"""Room for the worst case of one call, without which a short campaign could send none."""
LEASE_SECONDS = 10


class Campaign:
    def __init__(self, rig: Rig, runs: int, kills: int, seed: int) -> None:
        self.rig = rig
        self.random = random.Random(seed)
        self.orders = [f"order-{number}" for number in range(runs)]
        self.cap = CAP_PER_RUN * runs + SPARE_CAP
        self.faults = [self.kill] * kills + [self.stall, self.crash_database]
        self.random.shuffle(self.faults)
        self.answers = Counter()
        self.answering = asyncio.Lock()

    async def run(self) -> list[tenuto.Run]:
        await self.rig.have_workers(WORKERS)
        operator = asyncio.create_task(self.answer_waits())
        for number, fault in enumerate(self.faults):
            await self.rig.have_workers(WORKERS, ready=WORKERS - 1)
            await self.start(self.orders[number :: len(self.faults)])
            await asyncio.sleep(self.random.uniform(0, 0.6))
            await fault()
        await self.rig.have_workers(WORKERS)
        await until(self.all_have_ended, timeout=150 + len(self.orders))
        operator.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await operator
        return [await tenuto.runs.load(run.id) for run in await tenuto.runs.list(limit=None)]

    async def start(self, orders: list[str]) -> None:
        shop, budget = self.rig.shop, tenuto.Budget(self.cap, name="too-small")
        await asyncio.gather(
            *(shop.checkout.start(order, id=order) for order in orders),
            *(shop.capped_checkout.start(f"{o}c", id=f"{o}c", budget=budget) for o in orders),
        )

    async def all_have_ended(self) -> bool:
        await asyncio.sleep(1)
        return all(run.ended_at for run in await tenuto.runs.list(limit=None))

    async def busy_worker(self) -> WorkerProcess:
        busy = await until(lambda: [w for w in self.rig.workers if self.rig.calls_of(w)])
        return self.random.choice(busy)

    async def kill(self) -> None:
        self.rig.kill(await self.busy_worker())

    async def stall(self) -> None:
        # A stalled tool may yet act when it wakes, so nobody can say what became of it until then.
        async with self.answering:
            worker = await self.busy_worker()
            worker.send_signal(signal.SIGSTOP)
            calls = self.rig.calls_of(worker)
            await asyncio.sleep(LEASE_SECONDS + 1)
            plain = [call for call in calls if not call.order.endswith("c")]
            await until(lambda: all(map(self.rig.repeat_of, plain)))
            worker.send_signal(signal.SIGCONT)
            await asyncio.sleep(4)

    async def crash_database(self) -> None:
        await self.busy_worker()
        await asyncio.to_thread(self.rig.postgres.crash)
        await asyncio.sleep(2)
        await asyncio.to_thread(self.rig.postgres.start)

    async def answer_waits(self) -> None:
        """As an operator would: look whether the payment was made."""
        while True:
            await asyncio.sleep(0.5)
            with contextlib.suppress(tenuto.DatabaseError, tenuto.AnswerRefused):
                for wait in await tenuto.runs.waits():
                    async with self.answering:
                        run = await tenuto.runs.load(wait.run_id)
                        if run.id in self.rig.payments.read_text().split():
                            await run.supply(wait, result=f"paid {run.id}")
                            self.answers["supplied"] += 1
                        else:
                            await run.rerun(wait)
                            self.answers["run again"] += 1


def judge(campaign: Campaign, runs: list[tenuto.Run]) -> list[str]:
    """Print the figures, and return the broken promises."""
    rig, problems = campaign.rig, []
    payments = Counter(rig.payments.read_text().split())
    requests = Counter(call.order for call in rig.asked)
    lost = 0
    for run in runs:
        calls = [node for node in run.snapshot.tree.below() if node.kind == "model"]
        saved = [call for call in calls if call.status == "completed"]
        lost += len(calls) - len(saved)
        right = [f"lead: clerk: paid {run.id}", f"audit: {run.id}", f"receipt: {run.id}"]
        if run.status == "completed":
            if (run.output, len(saved), payments[run.id]) != (right, CALLS_PER_RUN, 1):
                problems.append(f"{run.id}: {run.output} from {len(saved)} calls")
        elif run.name == "checkout" or not isinstance(error_of(run), tenuto.BudgetExceeded):
            problems.append(f"{run.id} is {run.status}: {run.error}")
        if requests[run.id] > len(calls) or any(
            call is not run.snapshot.tree.get(call.path) for call in saved
        ):
            problems.append(f"{run.id}: a saved call was sent again")
    problems += [
        f"{order} was paid {times} times" for order, times in payments.items() if times > 1
    ]

    plain = [run for run in runs if run.name == "checkout"]
    capped = [run for run in runs if run.name != "checkout"]
    for title, group, server in ("Plain", plain, rig.server), ("Capped", capped, rig.capped_server):
        cost, guessed = sum(r.cost for r in group), sum(r.estimated_cost for r in group)
        ends = dict(Counter(run.status for run in group))
        print(f"{title} runs: {ends}. Billed ${server.bill}, booked ${cost} (${guessed} estimated)")
        if len(group) != len(campaign.orders) or not cost - guessed <= server.bill <= cost:
            problems.append(f"{title} runs: the journal does not match the bill")
    if not 0 < rig.capped_server.bill <= campaign.cap:
        problems.append("The bill is not within the cap")
    if all(run.status == "completed" for run in capped):
        problems.append("The cap was large enough for all, which proves nothing")
    if any(PASSWORD in worker.output for worker in rig.every_worker):
        problems.append("A worker logged the database's password")
    print(f"Cap: ${campaign.cap}. Requests: {len(rig.asked)}. Calls lost in flight: {lost}")
    print(f"Payments: {payments.total()}. Interrupted tools: {dict(campaign.answers)}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--logs", action="store_true", help="print what the workers logged")
    options = parser.parse_args()
    if options.runs < 2 * (options.kills + 2):
        parser.error("each fault needs at least two runs to strike")
    logging.getLogger("tenuto").setLevel(logging.ERROR)

    began = time.monotonic()
    with Rig(options.seed) as rig:
        campaign = Campaign(rig, options.runs, options.kills, options.seed)
        try:
            problems = judge(campaign, asyncio.run(campaign.run()))
        finally:
            for worker in rig.every_worker if options.logs else ():
                print(f"--- worker {worker.pid}\n{worker.output}", file=sys.stderr)
    faults = dict(Counter(fault.__name__ for fault in campaign.faults))
    print(f"Faults: {faults} in {time.monotonic() - began:.0f} s")
    print("\n".join(problems) or "Every promise held.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
