"""A workflow with every kind of step. The processes of test_crashes.py run it.

Model calls and side effects are appended to the file that `LEDGER` names, which outlives a kill.
"""

import asyncio
import gc
import itertools
import os
import signal
from pathlib import Path

from tenuto import Agent, Context, Review, Ruling, Run, Step, Workflow, tool
from tenuto.journal.database import Database, close_all
from tenuto.journal.runs import owners
from tenuto.testing import FakeModel, call


def note(*words: str) -> None:
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        print(*words, file=ledger)


def ledger() -> list[str]:
    return Path(os.environ["LEDGER"]).read_text().splitlines()


def agent(name, reply=None, **options):
    """Its answer depends on all that it was sent, so a mixed-up replay changes the output."""

    def answer(request):
        note("model", name)
        if request.tools and len(request.messages) == 1:
            offered = request.tools[0].name
            return call(offered, **({"amount": 5} if offered == "pay" else {"task": "Pay"}))
        last = request.messages[-1]
        said = getattr(last, "content", None) if request.tools else last.text
        return reply(said) if reply else f"{name}({said})"

    return Agent(name, model=FakeModel(answer), **options)


@tool(approval=True)
def pay(ctx: Context, amount: int) -> str:
    note("paid", ctx.run_id)
    return f"paid {amount}"


clerk = agent("clerk", tools=[pay])
financial = agent("financial", tools=[clerk])
legal, writer = agent("legal"), agent("writer")
critic = agent(
    "critic", lambda said: Review(feedback="More", score=3, approved=False), output=Review
)
judge = agent("judge", lambda said: Ruling(conclusion=said, converged=True), output=Ruling)

three_branches = Workflow("three_branches").parallel(financial, legal, writer)


async def file_it(state) -> list:
    note("function", state.context.run_id, state.context.path)
    return [(await writer.run("File")).output, dict(state.outputs)]


def double(number: int, ctx: Context) -> int:
    note("function", ctx.run_id, ctx.path)
    return number * 2


everything = (
    Workflow("everything")
    .parallel(clerk, Step(legal, "Read {{ input }}"))
    .when(lambda s: s[clerk], then=Workflow("inner").await_human("sign_off", schema=bool))
    .route(lambda s: s.previous, {True: writer}, "{{ outputs.legal }}")
    .evaluate(writer, "Improve", evaluator=critic, first="route", max_iterations=2)
    .debate([writer, legal], judge=judge)
    .map(double, over=lambda s: [1, 2])
    .loop(Workflow("again").step(legal, "{{ outputs.clerk }}"), until=lambda _, s: s.iteration == 2)
    .sleep(0)
    .await_event("confirmed", schema=int)
    .await_human("objection", timeout=0, default="none")
    .step(file_it)
)


async def play(run_id: str) -> Run:
    """Take a run to its end, from wherever it is, answering as its people would."""
    run = await everything.run("terms", id=run_id)
    while run.status != "completed":
        match run.waits[0].kind:
            case "approval":
                run = await run.approve()
            case "human":
                run = await run.resume(True)
            case "event":
                run = await run.send("confirmed", 10, event_id="once")
            case "outcome" if f"paid {run_id}" in ledger():
                run = await run.supply(result="paid 5")
            case _:
                run = await run.rerun()
    return run


async def begin() -> str:
    return (await three_branches.run("terms", id="r")).status


async def approve(wait: str) -> str:
    return (await (await three_branches.load("r")).approve(wait, by="ana")).status


def die_at(number: int, moment: str) -> None:
    """`kill -9` at this write: inside its transaction, or as soon as that has committed."""
    writes = itertools.count(1)

    def kill() -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    def or_die(write):
        async def counted(db, query, *args, **kwargs):
            if query is owners.renew or next(writes) != number:  # Renewals go by the clock.
                return await write(db, query, *args, **kwargs)
            if moment == "before":
                await write(db, lambda conn: (query(conn, *args, **kwargs), kill()))
            await write(db, query, *args, **kwargs)
            return kill()

        return counted

    Database.write = or_die(Database.write)
    Database.retry_forever = or_die(Database.retry_forever)


def sweep(moment: str, stride: int) -> list[str]:
    """Kills a run at every `stride`th write, each in a run of its own, until one gets through."""
    asyncio.run(play("unharmed"))  # Also imports everything, once for all the forks.
    close_all()
    gc.freeze()
    killed = []
    while True:
        number = (len(killed) + 1) * stride
        if (child := os.fork()) == 0:
            die_at(number, moment)
            asyncio.run(play(f"killed-{number}"))
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0:
            return killed
        assert code == -signal.SIGKILL
        killed.append(f"killed-{number}")
