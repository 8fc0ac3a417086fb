"""Plays recorded coding jobs through an agent, under spending caps and in small context windows.

    python -m benchmarks.jobs PATH [--sample 25] [--only money answer] [--processes 2]

Each line of the file is a job's sizes: `prompt_bytes`, and `calls`, each of which is its output
tokens, the bytes of its text and the bytes of its tool's result. The last call is the answer.
The loopback server writes text of those sizes, and keeps a prefix cache and its own bill.
"""

import argparse
import asyncio
import json
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import NamedTuple

import tenuto
from tenuto import Agent, Budget, Model, Price, TenutoError
from tests.support.provider_server import ProviderServer, Reject, Say, Seen, Window
from tests.support.provider_server.billing import input_tokens, tokens

MAX_TOKENS = 16_384
BYTES_PER_TOKEN = 3.3
PRICE = Price(input=2, output=12, cached="0.2")
NO_CAP = Decimal(10_000)
LARGE, SMALL = Window(1_000_000), Window(16_000)
_CALL_BYTES = len('shell{"step": 10}')


class Turn(NamedTuple):
    output_tokens: int
    text_bytes: int
    result_bytes: int


@dataclass(frozen=True)
class Job:
    id: int
    prompt_bytes: int
    turns: Sequence[Turn]

    @property
    def longest_reply(self) -> int:
        return max(turn.output_tokens for turn in self.turns)

    @property
    def arithmetic_cost(self) -> Decimal:
        """With no framing and no tool definition, and all of the last request read from cache."""
        cached, fresh, total = 0, self.prompt_bytes, Decimal(0)
        for turn in self.turns:
            total += (cached * PRICE.cached + fresh * PRICE.input) / Decimal(BYTES_PER_TOKEN)
            total += turn.output_tokens * PRICE.output
            cached, fresh = cached + fresh, turn.text_bytes + turn.result_bytes
        return total / 1_000_000


@dataclass(frozen=True)
class Setup:
    title: str
    group: str
    target: float
    """The share of jobs that must succeed."""
    cap: str | None = None
    """As a multiple of the job's cost."""
    when_spent: str = "fail"
    window: Window = LARGE
    tells_window: bool = True
    compacts: bool = True


BASELINE = Setup("No cap and no compaction", "", 1, compacts=False)
SETUPS = (
    Setup("Finish at 1.25 times the cost", "money", 0.8, cap="1.25"),
    Setup("Finish at 1.5 times the cost", "money", 0.98, cap="1.5"),
    Setup("Answer at half the cost", "answer", 1, cap="0.5", when_spent="answer"),
    Setup("Finish in 16,000 tokens of input", "window", 1, window=SMALL),
    Setup("Finish in 16,000 tokens with output", "shared", 1, window=Window(16_000, shared=True)),
    Setup("Finish in 16,000 tokens, not told so", "untold", 1, window=SMALL, tells_window=False),
    Setup("Cost no more in a large window", "large", 1),
)


@dataclass(frozen=True)
class Result:
    """How one job went in one set-up."""

    ending: str
    """One of "finished", "answered early" and "answer cut", or else the kind of error."""
    error: str
    cap: Decimal
    bill: Decimal
    two_calls: Decimal
    """The bill for the first two requests."""
    task_tokens: int
    """The size of the first request."""
    summaries: int
    overflows: int


def filler(label: str, size: int) -> str:
    """Text of that many bytes, in lines, which no other label's text repeats."""
    line = f"{label}: some code, output or reasoning, of about the usual width for a line.\n"
    return (line * (size // len(line) + 1))[: max(size - 1, 0)] + "."


class Player:
    """The model and the tool of one job. It knows its place by the calls that the tool has run."""

    def __init__(self, job: Job, server: ProviderServer) -> None:
        self.job, self.done, self.summaries = job, 0, 0
        self.task = filler(f"Task {job.id}", job.prompt_bytes)
        self.answer = filler("Answer", job.turns[-1].text_bytes)
        self.task_tokens = 0
        self.bills: list[Decimal] = []
        """The server's bill before each request."""
        self._server = server

    async def shell(self, step: int) -> str:
        """Run a command."""
        assert step == self.done, f"Step {step} ran in the place of step {self.done}."
        self.done += 1
        return filler(f"Result {step}", self.job.turns[step].result_bytes)

    def respond(self, seen: Seen) -> Say | Reject:
        self.task_tokens = self.task_tokens or input_tokens(seen)
        self.bills.append(self._server.bill)
        turns, told = self.job.turns, seen.messages[-1].text
        if not seen.tools_allowed and re.search("^Summarise", told, re.MULTILINE):
            self.summaries += 1
            size = min(max(input_tokens(seen) // 10, 200), 1500) * BYTES_PER_TOKEN
            return Say(filler(f"Summary {self.summaries}", int(size)))
        if not any(f"Task {self.job.id}:" in message.text for message in seen.messages):
            return Reject(400, message="The request has lost the task.")
        if not (seen.tools_allowed or re.search("money|budget", told, re.IGNORECASE)):
            return Reject(400, message="Tools are forbidden, and the model was not told why.")
        if self.done == len(turns) - 1 or not seen.tools_allowed:
            return _say(turns[-1], self.answer)
        turn = turns[self.done]
        text = filler(f"Reply {self.done}", turn.text_bytes - _CALL_BYTES)
        return _say(turn, text, ("shell", {"step": self.done}))


def _say(turn: Turn, text: str, *calls: tuple) -> Say:
    """A reply that is billed as recorded. What its text does not account for was reasoning."""
    hidden = max(turn.output_tokens - tokens(text, BYTES_PER_TOKEN), 0)
    return Say(text, calls, hidden_reasoning=hidden, output_tokens=turn.output_tokens)


async def play(job: Job, setup: Setup, cost: Decimal = NO_CAP) -> Result:
    """Run one job, which costs `cost` when nothing limits it, against a server of its own."""
    cap = round(cost * Decimal(setup.cap), 9) if setup.cap else NO_CAP
    window = setup.window
    server = ProviderServer(
        window=window, cache=True, bytes_per_token=BYTES_PER_TOKEN, record=False
    )
    player = Player(job, server)
    server.respond = player.respond
    with server:
        model = Model(
            "coder" if window.shared else "gemini-3-pro-preview",  # Gemini's is for input only.
            base_url=f"{server.url}/v1",
            price=PRICE,
            context_window=window.tokens if setup.tells_window else None,
        )
        agent = Agent(
            "coder",
            model=model,
            tools=[player.shell],
            max_tokens=MAX_TOKENS,
            max_steps=None,
            **({} if setup.compacts else {"compaction": None}),
        )
        try:
            run = await agent.run(player.task, budget=Budget(cap, when_spent=setup.when_spent))
        except TenutoError as error:
            ending = type(error).__name__ + ("" if server.bill else " before any spending")
            message = str(error)
        else:
            message = ""
            ending = "finished" if player.done == len(job.turns) - 1 else "answered early"
            ending = ending if run.output == player.answer else "answer cut"
    two_calls = [*player.bills[2:], server.bill][0]
    return Result(
        ending,
        message,
        cap,
        server.bill,
        two_calls,
        player.task_tokens,
        player.summaries,
        server.overflows,
    )


async def play_all(job: Job, setups: Sequence[Setup], by_arithmetic: bool) -> dict[Setup, Result]:
    results = {BASELINE: await play(job, BASELINE)}
    cost = job.arithmetic_cost if by_arithmetic else results[BASELINE].bill
    for setup in setups:
        results[setup] = await play(job, setup, cost)
    return results


def why_impossible(job: Job, setup: Setup, result: Result, baseline: Result) -> str | None:
    """Why no library could succeed at this job in this set-up, if none could."""
    if setup.when_spent == "answer" and result.cap < baseline.two_calls:
        return "the cap does not cover the first two calls"
    if baseline.task_tokens > setup.window.tokens:
        return "the task alone passes the window"
    if setup.window.shared and baseline.task_tokens + job.longest_reply > setup.window.tokens:
        return "the task and one reply pass the window"
    return None


def failure_of(setup: Setup, result: Result, baseline: Result) -> str | None:
    if result.ending == "answered early" and setup.when_spent == "answer":
        return None
    if result.ending != "finished":
        return result.ending
    return "cost more" if setup.group == "large" and result.bill > baseline.bill else None


def report(jobs: Sequence[Job], played: Sequence[dict[Setup, Result]]) -> bool:
    """Print each set-up's figures, and return whether every target was met within its cap."""
    verdicts: list[bool] = []
    for setup in played[0]:
        rows = [(job, each[setup], each[BASELINE]) for job, each in zip(jobs, played, strict=True)]
        set_aside, failed, counted = {}, {}, 0
        for job, result, baseline in rows:
            if reason := why_impossible(job, setup, result, baseline):
                set_aside[job.id] = reason
                continue
            counted += 1
            if failure := failure_of(setup, result, baseline):
                failed[job.id] = failure
        over = sum(result.bill > result.cap for _, result, _ in rows)
        succeeded = counted - len(failed)
        verdicts.append(succeeded >= setup.target * counted and not over)
        print(
            f"\n{'ok  ' if verdicts[-1] else 'MISS'} {setup.title}: {succeeded} of {counted} "
            f"({succeeded / max(counted, 1):.1%}, target {setup.target:.0%}). "
            f"Bills over the cap: {over}."
        )
        _print_ratios("the bill with no limits", (r.bill / b.bill for _, r, b in rows if b.bill))
        _print_ratios("the arithmetic cost", (r.bill / job.arithmetic_cost for job, r, _ in rows))
        if setup.cap:
            _print_ratios("the cap", (r.bill / r.cap for _, r, _ in rows))
        summaries = sum(result.summaries for _, result, _ in rows)
        overflows = sum(result.overflows for _, result, _ in rows)
        print(f"     Summaries: {summaries}. Requests refused as too long: {overflows}.")
        _print_reasons("Failed", failed)
        if error := next((r.error for job, r, _ in rows if job.id in failed and r.error), None):
            print(f"     The first error: {error[:400]}")
        _print_reasons("Not counted", set_aside)
    return all(verdicts)


def _print_ratios(base: str, ratios: Iterable[Decimal]) -> None:
    if ratios := sorted(ratios):
        print(f"     Bill over {base}: median {median(ratios):.3f}, most {ratios[-1]:.3f}.")


def _print_reasons(label: str, reasons: dict[int, str]) -> None:
    for reason, count in Counter(reasons.values()).most_common():
        ids = [str(id) for id, each in reasons.items() if each == reason]
        print(f"     {label}, {count} (jobs {' '.join(ids[:8])}): {reason}")


def read_jobs(path: Path) -> list[Job]:
    """The jobs in a file. Each is known by its line, counted from 1."""
    lines = enumerate(path.read_text().splitlines(), 1)
    records = ((number, json.loads(line)) for number, line in lines if line.strip())
    return [Job(n, r["prompt_bytes"], [Turn(*call) for call in r["calls"]]) for n, r in records]


def _use_own_database(folder: str) -> None:
    tenuto.configure(database_url=f"sqlite:///{tempfile.mkdtemp(dir=folder)}/jobs.db")


def _play_all_sync(job: Job, setups: Sequence[Setup], by_arithmetic: bool) -> dict[Setup, Result]:
    return asyncio.run(play_all(job, setups, by_arithmetic))


def main() -> None:
    groups = list(dict.fromkeys(setup.group for setup in SETUPS))
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--sample", type=int, help="play this many jobs, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, nargs="+", help="play the jobs on these lines")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="the set-ups")
    parser.add_argument(
        "--arithmetic",
        action="store_true",
        help="base caps on the cost worked out from the file, not the server's bill with no limits",
    )
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()

    chosen = [job for job in read_jobs(options.path) if job.id in (options.jobs or [job.id])]
    jobs = [job for job in chosen if job.longest_reply <= MAX_TOKENS]
    print(f"Left out, for a reply over {MAX_TOKENS:,} tokens: {len(chosen) - len(jobs)} jobs.")
    if options.sample:
        jobs = random.Random(options.seed).sample(jobs, min(options.sample, len(jobs)))
    if not jobs:
        parser.error("no job is left to play")
    setups = [setup for setup in SETUPS if setup.group in options.only]
    work = partial(_play_all_sync, setups=setups, by_arithmetic=options.arithmetic)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(
            options.processes, get_context("spawn"), _use_own_database, (folder,)
        ) as pool,
    ):
        played = []
        for results in pool.map(work, jobs):
            played.append(results)
            if len(played) % 10 == 0:
                print(f"Played {len(played)} of {len(jobs)} jobs.", file=sys.stderr)
    sys.exit(0 if report(jobs, played) else 1)


if __name__ == "__main__":
    main()
