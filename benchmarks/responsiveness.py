"""How a FastAPI server answers other requests while it streams 200 runs at once.

Each run has a blocking tool, and for two seconds another process holds the database's write lock.
With `--local`, one more run streams from a local model meanwhile.
"""

import asyncio
import contextlib
import os
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time

import httpx2
from fastapi import FastAPI, Request

from tenuto import Agent
from tenuto.web import vercel_chat
from tests.support.provider_server import MODELS, ProviderServer, Say

RUNS = 200


def lookup(order: int) -> str:
    time.sleep(1)
    return "shipped"


agents = {
    "hosted": Agent("hosted", model=MODELS["chat"], tools=[lookup]),
    "local": Agent("local", model="local:HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=40),
}
app = FastAPI()


@app.post("/chat/{agent}/{conversation}")
async def chat(request: Request, agent: str, conversation: str):
    return await vercel_chat(request, agents[agent], conversation=conversation)


@app.get("/ping")
async def ping():
    return "pong"


def respond(seen):
    if seen.tool_results:
        return Say(chunks=["word "] * 20, chunk_delay=0.25)
    return Say(calls=[("lookup", {"order": 7})], delay=1)


async def talk(http, agent, conversation):
    message = {"role": "user", "parts": [{"type": "text", "text": "Where is order 7?"}]}
    response = await http.post(f"/chat/{agent}/{conversation}", json={"messages": [message]})
    assert '"status": "completed"' in response.text, response.text


def ping_until(url, is_over):
    waits = []
    with httpx2.Client(base_url=url, timeout=120) as http:
        while not is_over():
            began = time.perf_counter()
            http.get("/ping")
            waits.append(1000 * (time.perf_counter() - began))
            time.sleep(0.02)
    return waits


def hold_the_lock(file):
    time.sleep(3)
    with contextlib.closing(sqlite3.connect(file, timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        time.sleep(2)


async def measure(url, file):
    local = ["local"] if "--local" in sys.argv else []
    limits = httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(base_url=url, timeout=300, limits=limits) as http:
        for agent in ("hosted", *local):
            await talk(http, agent, f"warm-{agent}")
        began = time.perf_counter()
        chats = asyncio.gather(*(talk(http, a, n) for n, a in enumerate(["hosted"] * RUNS + local)))
        waits, *_ = await asyncio.gather(
            asyncio.to_thread(ping_until, url, chats.done),
            asyncio.to_thread(hold_the_lock, file),
            chats,
        )
    median, worst = statistics.median(waits), max(waits)
    print(f"{RUNS + len(local)} streams took {time.perf_counter() - began:.1f} s.")
    print(f"{len(waits)} pings: median {median:.0f} ms, ", end="")
    print(f"95th percentile {statistics.quantiles(waits, n=20)[-1]:.0f} ms, worst {worst:.0f} ms.")


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        ProviderServer(respond) as provider,
        socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
    ):
        file, fd = f"{folder}/tenuto.db", listener.fileno()
        env = os.environ | provider.env | {"TENUTO_DATABASE_URL": f"sqlite:///{file}"}
        command = [sys.executable, "-m", "uvicorn", "benchmarks.responsiveness:app"]
        options = ["--fd", str(fd), "--log-level", "warning"]
        with subprocess.Popen([*command, *options], env=env, pass_fds=[fd]) as server:
            try:
                asyncio.run(measure(f"http://127.0.0.1:{listener.getsockname()[1]}", file))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
