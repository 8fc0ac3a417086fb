"""How three workers share a queued map, and how soon a killed one's run moves again.

python -m benchmarks.takeover
"""

import asyncio
import time
from collections import Counter

from benchmarks.rig import Rig
from tests.support.workers import until

WORKERS = 3
KILLS = 5


async def share_a_map(rig: Rig) -> None:
    await rig.have_workers(WORKERS)
    items, began = [f"item-{number}" for number in range(100)], time.monotonic()
    run = await (await rig.shop.audit_all.start(items)).join()
    if run.output != [f"audit: {item}" for item in items]:
        raise SystemExit(f"The map ended with {run.output}.")
    shares = sorted(Counter(call.pid for call in rig.asked).values())
    print(f"A map of 100 took {time.monotonic() - began:.1f} s. Items by worker: {shares}")


async def time_a_takeover(rig: Rig, order: str) -> float:
    """From `kill -9` in mid-call until the provider gets that call from another worker."""
    await rig.have_workers(WORKERS)
    run = await rig.shop.audit.start(order)
    (call,) = await until(rig.in_flight.copy)
    rig.kill(next(worker for worker in rig.workers if worker.pid == call.pid))
    killed_at = time.monotonic()
    await run.join()
    return rig.repeat_of(call).at - killed_at


async def measure(rig: Rig) -> None:
    await share_a_map(rig)
    seconds = [await time_a_takeover(rig, f"order-{number}") for number in range(KILLS)]
    print(f"Takeovers: {', '.join(f'{each:.1f}' for each in sorted(seconds))} s")


if __name__ == "__main__":
    with Rig(latency=(1, 1)) as rig:
        asyncio.run(measure(rig))
