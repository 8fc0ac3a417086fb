"""`ctx.store`: what is kept, who sees it, and what parallel calls make of it."""

import asyncio
import os
import signal
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum

import pytest
from pydantic import BaseModel, SecretStr
from sqlalchemy import func, select

import tenuto
from tenuto import (
    Agent,
    Attachment,
    Context,
    Middleware,
    RunFailed,
    Step,
    StoreConflict,
    TenutoError,
    ToolError,
    Worker,
    Workflow,
    conversations,
    tool,
)
from tenuto.journal.database import database
from tenuto.journal.db.tables import blobs
from tenuto.testing import FakeModel, call
from tests.support.processes import spawned
from tests.support.workers import PATIENCE


class Plan(BaseModel):
    goal: str = ""
    owner: str = ""
    steps: list[str] = []


@dataclass
class Point:
    x: Decimal


class Colour(StrEnum):
    RED = "red"


@tool
def note(ctx: Context, text: str) -> list[str]:
    ctx.store.setdefault("notes", []).append(text)
    return ctx.store["notes"]


@tool(approval=True)
def publish(ctx: Context) -> dict:
    return dict(ctx.store)


def bump(ctx: Context) -> str:
    ctx.store.setdefault("notes", []).append("bumped")
    ctx.store["count"] = ctx.store.get("count", 0) + 1
    return "ok"


def agent_of(*replies, tools=(note, publish), **options):
    return Agent("clerk", model=FakeModel(*replies), tools=list(tools), **options)


def step_of(name, change):
    def function(ctx: Context) -> None:
        change(ctx.store)

    return Step(function, name=name)


def flow_of(*changes):
    flow = Workflow("flow")
    for number, change in enumerate(changes):
        flow = flow.step(step_of(f"step{number}", change).runnable.function, name=f"step{number}")
    return flow


def results(run):
    return [use.result for use in run.tool_results]


async def stored_bytes():
    total = select(func.coalesce(func.sum(func.length(blobs.c.text)), 0))
    patches = total.where(blobs.c.text.startswith('{"place":'))
    return await database().read(lambda conn: conn.scalar(patches))


async def test_writes_outlast_an_approval():
    agent = agent_of(call(note, text="a"), call(note, text="b"), call(publish), "Done.")
    run = await agent.run("Go.")
    assert (run.status, await run.store()) == ("waiting", {"notes": ["a", "b"]})
    run = await (await agent.load(run.id)).approve()
    assert results(run) == [["a"], ["a", "b"], {"notes": ["a", "b"]}]
    assert await (await tenuto.runs.load(run.id)).store() == {"notes": ["a", "b"]}


async def test_values_come_back_as_they_were():
    values = {
        "plan": Plan(goal="ship"),
        "points": [Point(Decimal("1.50"))],
        "bytes": b"\x00\xff",
        "file": Attachment(b"%PDF-1.4", "application/pdf"),
        "tuple": (1, {2: {3}}),
        "enum": [Colour.RED],
        "counter": Counter("aab"),
        "$tag": {"$decimal": "10"},
        "odd \x00 \ud800": "text \x00 \ud800",
        "none": None,
    }
    seen = {}
    flow = flow_of(lambda store: store.update(values)).await_human("pause")
    run = await flow.step(lambda ctx: seen.update(ctx.store), name="read").run()
    await run.resume("go")
    assert repr(seen) == repr(values)


def _local():
    @dataclass
    class Local:
        x: int

    return Local(1)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(k=threading.Lock()), r"ctx.store\['k'\] cannot be saved"),
        (lambda s: s.update(k=[SecretStr("hunter2")]), r"ctx.store\['k'\].*\[0\] is a secret"),
        (lambda s: s.update(k=_local()), r"ctx.store\['k'\] cannot be saved"),
        (lambda s: s.setdefault("k", []).append(object()), r"ctx.store\['k'\] cannot be saved"),
        (lambda s: s.setdefault("k", [b""]).append(_local()), r"\['k'\] cannot be saved: \[1\]"),
        (lambda s: s.update({1: 2}), "must be a str"),
        (lambda s: s.increment("kept"), "must be ints or floats"),
        (lambda s: s.increment("k", "1"), "must be ints or floats"),
        (lambda s: s.update(k="x" * 32_000_001), r"ctx.store\['k'\] would take 32,000,003"),
        (lambda s: s.update(a="x" * 17_000_000, b="x" * 17_000_000), "limit is 32,000,000"),
    ],
)
async def test_what_cannot_be_kept_is_refused(change, message):
    with pytest.raises(RunFailed, match=message) as failed:
        await flow_of(lambda store: store.update(kept="yes"), change).run()
    assert await failed.value.run.store() == {"kept": "yes"}


@pytest.mark.sqlite_only
async def test_every_edit_in_place_is_saved():
    def first():
        plan, tasks = Plan(), [{"id": n, "done": 0} for n in range(8)]
        return {"plan": plan, "tasks": tasks, "tags": {"a"}, "by": defaultdict(list), "text": "abc"}

    edits = [
        lambda s: s["plan"].steps.append("test"),
        lambda s: setattr(s["plan"], "goal", "ship"),
        lambda s: s["tasks"][1].update(done=False),
        lambda s: s["tasks"].pop(0),
        lambda s: s["tasks"].insert(2, Point(Decimal(1))),
        lambda s: s["tasks"].append(Plan(goal="last")),
        lambda s: s.setdefault("points", {}).update(a=Point(Decimal(1))),
        lambda s: s["points"].update(b=Point(Decimal(2))),
        lambda s: s["points"].update({3: Point(Decimal(3))}),
        lambda s: s["points"].update({4: Point(Decimal(4))}),
        lambda s: s["tasks"].reverse(),
        lambda s: s["tasks"][1].update(id=s["tasks"][1].pop("id")),
        lambda s: s["tags"].symmetric_difference_update({"a", 1}),
        lambda s: s["by"][1].append("x"),
        lambda s: s.update(text=s["text"].replace("b", "bb")),
        lambda s: s.update(tags=len(s.pop("tags"))),
        lambda s: s.pop("by"),
    ]
    expected, seen = first(), []

    def checked(edit):
        def change(store):
            seen.append({key: repr(store[key]) for key in store})
            assert seen[-1] == {key: repr(value) for key, value in expected.items()}
            edit(store), edit(expected)

        return change

    run = await flow_of(lambda store: store.update(first()), *map(checked, edits)).run()
    store = await run.store()
    assert (store, len(seen)) == (expected, len(edits))
    assert store["plan"].model_fields_set == {"goal"}


async def test_a_tool_error_keeps_its_writes_and_a_failure_undoes_them():
    attempts = []

    def fragile(ctx: Context, refuse: bool) -> str:
        ctx.store.increment("tries")
        note(ctx, "tried")
        if refuse:
            raise ToolError("No.")
        attempts.append(ctx.store["tries"])
        if len(attempts) == 1:
            raise ConnectionError
        return "ok"

    replies = call(fragile, refuse=True), call(fragile, refuse=False), "Done."
    with pytest.raises(RunFailed) as failed:
        await agent_of(*replies, tools=[fragile]).run("Go.")
    assert await failed.value.run.store() == {"tries": 1, "notes": ["tried"]}
    run = await failed.value.run.retry()
    assert (await run.store(), attempts) == ({"tries": 2, "notes": ["tried"] * 2}, [2, 2])


async def test_a_tool_that_waits_sees_the_same_again_and_writes_once():
    seen = []

    def draft(ctx: Context) -> dict:
        notes = ctx.store.setdefault("notes", [])
        notes.append("before")
        note(ctx, "nested")
        notes.append("held")
        seen.append(list(ctx.store["notes"]))
        published = publish(ctx)
        notes.append("after")
        return published

    replies = [call(note, text="sibling"), call(draft)], "Done."
    run = await agent_of(*replies, tools=[note, draft]).run("Go.")
    assert await run.store() == {"notes": ["sibling", "nested"]}
    run = await run.approve()
    assert seen == [["before", "nested", "held"]] * 2
    assert {"notes": seen[0]} in results(run)
    assert await run.store() == {"notes": ["sibling", "before", "nested", "held", "after"]}


async def test_sub_agents_and_instructions_see_the_callers_writes():
    model = FakeModel(call(note, text="child"), "Noted.")
    child = Agent("child", model=model, tools=[note], instructions=lambda ctx: str(ctx.store))
    replies = call(note, text="lead"), call(child, task="Go."), call(note, text="end"), "Done."
    run = await agent_of(*replies, tools=[note, child]).run("Go.")
    assert model.requests[0].instructions == "{'notes': ['lead']}"
    assert await run.store() == {"notes": ["lead", "child", "end"]}


async def test_a_tool_that_closes_over_its_callers_context_writes_as_itself():
    async def outer(ctx: Context) -> None:
        @tool
        async def inner() -> None:
            ctx.store.increment("count")

        await inner()
        await publish.acall(ctx)

    run = await (await Workflow("flow").step(outer).run()).approve()
    assert await run.store() == {"count": 1}


async def test_nested_calls_in_tasks_and_threads_keep_all_their_writes():
    async def gathered(ctx: Context) -> None:
        await asyncio.gather(*(note.acall(ctx, text) for text in "abc"))
        unawaited = asyncio.ensure_future(note.acall(ctx, "d"))
        await asyncio.sleep(0)
        assert not unawaited.done()

    def pooled(ctx: Context) -> None:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(note, [ctx] * 3, "efg"))
        publish(ctx)

    run = await (await Workflow("flow").step(gathered).step(pooled).run()).approve()
    assert sorted((await run.store())["notes"]) == list("abcdefg")


async def test_parallel_calls_are_merged_in_the_order_of_the_reply():
    second_is_done = asyncio.Event()

    async def work(ctx: Context, name: str) -> list[str]:
        if name == "ana":
            await second_is_done.wait()
        store = ctx.store
        store.setdefault("notes", []).append(name)
        store.setdefault("files", {})[name] = name.encode()
        store.setdefault("seen", set()).update({name, "both"})
        setattr(store.setdefault("plan", Plan()), "goal" if name == "ana" else "owner", name)
        store["plan"].steps.append(name)
        store["language"] = "en"
        store.increment("count")
        asyncio.get_running_loop().call_later(0.05, second_is_done.set)
        return store["notes"]

    replies = [call(work, name="ana"), call(work, name="ben")], call(publish), "Done."
    waiting = await agent_of(*replies, tools=[work, publish]).run("Go.")
    run = await waiting.approve()
    assert results(run)[:2] == [["ana"], ["ben"]]
    expected = {
        "notes": ["ana", "ben"],
        "files": {"ana": b"ana", "ben": b"ben"},
        "seen": {"ana", "ben", "both"},
        "plan": Plan(goal="ana", owner="ben", steps=["ana", "ben"]),
        "language": "en",
        "count": 2,
    }
    assert await waiting.store() == await run.store() == expected


async def test_the_model_and_the_log_are_told_of_a_conflict(caplog):
    model = FakeModel([call(bump), call(bump)], call(publish), call(bump), "Done.")
    run = await Agent("clerk", model=model, tools=[bump, publish]).run("Go.")
    assert await run.store() == {"notes": ["bumped"], "count": 1}
    run = await run.approve()
    for request in model.requests[1:]:
        kept, dropped = request.messages[2:4]
        assert (kept.content, dropped.content["result"]) == ("ok", "ok")
        assert "nothing that it saved was kept" in dropped.content["warning"]
    assert "'turn:1/tool:1' and another call both changed ctx.store['count']" in caplog.text
    assert await run.store() == {"notes": ["bumped"] * 2, "count": 2}


async def test_tools_that_run_alone_see_each_other():
    run = await agent_of([call(bump)] * 3, "Done.", tools=[tool(alone=True)(bump)]).run("Go.")
    assert (await run.store())["count"] == 3


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda s: s.update(n=s["n"] + 1),) * 2,
        (lambda s: s.update(log=s.get("log", "") + "."),) * 2,
        (lambda s: s["queue"].pop(0),) * 2,
        (lambda s: s["counts"].update("a"),) * 2,
        (lambda s: s.update(new=["a"]), lambda s: s.update(new=["b"])),
        (lambda s: s["queue"].insert(0, {}), lambda s: s["queue"][1].update(done=True)),
        (lambda s: s["queue"].append(1), lambda s: s.pop("queue")),
        (lambda s: s.update(files={1: 2}), lambda s: s["files"].update(a=1)),
    ],
)
async def test_branches_that_conflict_fail_their_step_once(one, other):
    def first():
        return {"n": 0, "queue": [{"id": 1}, {"id": 2}], "counts": Counter(), "files": {}}

    flow = flow_of(lambda store: store.update(first()))
    with pytest.raises(RunFailed, match=r"other' and another call both changed ctx\.store") as stop:
        await flow.parallel(step_of("one", one), step_of("other", other)).run()
    run = await stop.value.run.retry()
    one(expected := first())
    assert await run.store() == expected


async def test_a_nested_call_that_conflicts_raises_in_its_caller():
    async def both(ctx: Context) -> list[str]:
        calls = (tool(name=name)(bump).acall(ctx) for name in ("one", "other"))
        return sorted(
            type(r).__name__ for r in await asyncio.gather(*calls, return_exceptions=True)
        )

    run = await Workflow("flow").step(both).run()
    assert run.output == [StoreConflict.__name__, "str"]
    assert await run.store() == {"notes": ["bumped"], "count": 1}


@pytest.mark.parametrize("options", [{"concurrency": 2}, {"queue": "default"}])
async def test_a_maps_items_begin_alike_and_are_merged_in_order(options):
    def item(ctx: Context, text: str) -> list[str]:
        if text == "b":
            publish(ctx)
        return note(ctx, text)

    flow = flow_of(lambda store: store.update(notes=["first"], items=list("abcd")))
    flow = flow.map(item, over=lambda state: state.context.store["items"], **options)
    async with Worker([flow]):
        run = await (await flow.start()).join(timeout=PATIENCE)
        run = await (await run.approve()).join(timeout=PATIENCE)
    assert run.output == [["first", text] for text in "abcd"]
    assert (await run.store())["notes"] == ["first", *"abcd"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    "change", [lambda s: s.update(a=1), lambda s: s["notes"].append(1), lambda s: s.clear()]
)
@pytest.mark.parametrize("place", ["instructions", "run", "model", "tool", "condition"])
async def test_other_code_may_only_read(place, change):
    async def wrap(self, ctx, value, proceed):
        result = await proceed(value)
        change(ctx.store)
        return result

    flow = flow_of(lambda store: store.update(notes=[]))
    if place == "condition":
        flow = flow.when(lambda state: change(state.context.store), step_of("then", len))
    else:
        options = {"middleware": [type("Writer", (Middleware,), {place: wrap})()]}
        if place == "instructions":
            options = {"instructions": lambda ctx: change(ctx.store)}
        flow = flow.step(agent_of(call(note, text="a"), "Done.", **options), prompt="Go.")
    with pytest.raises(RunFailed, match=r"ctx\.store\['\w+'\] cannot be changed here"):
        await flow.run()


@pytest.mark.sqlite_only
async def test_a_write_after_the_function_has_returned_is_refused():
    kept = []
    run = await flow_of(kept.append).run()
    for store in kept[0], await run.store():
        with pytest.raises(TenutoError, match="cannot be changed here"):
            store["late"] = 1


async def test_middleware_that_waits_after_a_tool_neither_loses_nor_doubles_its_writes():
    class Review(Middleware):
        async def tool(self, ctx, call, proceed):
            await note.acall(ctx, "before")
            result = await proceed(call)
            await publish.acall(ctx)
            return result

    run = await agent_of(call(note, text="tool"), "Done.", middleware=[Review()]).run("Go.")
    assert await run.store() == await (await run.approve()).store() == {"notes": ["before", "tool"]}


async def test_a_tool_whose_result_was_refused_keeps_its_writes():
    @tool
    def count(ctx: Context) -> int:
        ctx.store.increment("count")
        return "many"

    with pytest.raises(RunFailed) as failed:
        await Workflow("flow").step(count).run({})
    run = await (await failed.value.run.retry()).supply(result=1)
    assert await run.store() == {"count": 1}


def chatty(request):
    """Notes each message, and then fails or waits if that says so."""
    last = request.messages[-1]
    said = next(m.text for m in reversed(request.messages) if isinstance(m, tenuto.messages.Prompt))
    if isinstance(last, tenuto.messages.Prompt):
        return "Hello." if said == "hello" else call(note, text=said)
    return {"fail": RuntimeError("Broken."), "wait": call(publish)}.get(said, "Noted.")


async def test_a_conversation_keeps_what_its_finished_calls_wrote():
    agent = agent_of(chatty)
    first = await agent.run("one", conversation="a")
    await agent.run("hello", conversation="a")
    with pytest.raises(RunFailed):
        await agent.run("fail", conversation="a")
    waiting = await agent.run("wait", conversation="a")
    await (await agent.run("never begun", conversation="a")).cancel()
    await waiting.cancel()
    other = await agent.run("other", conversation="b")
    await tenuto.prune(older_than=3600)
    last = await agent.run("two", conversation="a")

    assert await last.store() == {"notes": ["one", "fail", "wait", "two"]}
    assert (await first.store(), await other.store()) == ({"notes": ["one"]}, {"notes": ["other"]})
    await conversations.delete("a")
    assert await (await agent.run("hello", conversation="a")).store() == {}
    assert await other.store() == {"notes": ["other"]}
    await conversations.delete("b")
    assert await stored_bytes() == 0


async def test_pruning_deletes_only_the_stores_of_the_runs_that_it_deletes(travel):
    await flow_of(lambda store: store.update(big="x" * 10_000)).run()
    waiting = await agent_of(call(note, text="a"), call(publish), "Done.").run("Go.")
    travel(7200)
    await tenuto.prune(older_than=3600)
    assert await stored_bytes() < 1000
    assert await (await waiting.approve()).store() == {"notes": ["a"]}


@pytest.mark.sqlite_only
async def test_bytes_grow_with_what_is_written():
    def grow(ctx: Context) -> None:
        ctx.store.setdefault("plan", Plan()).steps.append("s" * 500)
        ctx.store["log"] = ctx.store.get("log", "") + "l" * 500

    await agent_of(*[call(grow)] * 40, "Done.", tools=[grow], max_steps=41).run("Go.")
    assert (in_one_run := await stored_bytes()) < 40 * 2000

    agent = agent_of(*[call(grow), "Done."] * 40, tools=[grow], history_turns=1)
    for _ in range(40):
        run = await agent.run("Go.", conversation="a")
    assert len((await run.store())["log"]) == 40 * 500
    assert len(run.snapshot.tree[""].detail.inherited) <= 5
    assert await stored_bytes() - in_one_run < 40 * 2000 * 4


async def crashing(is_fatal):
    def risky(ctx: Context) -> list[str]:
        ctx.store["notes"].append("own")
        notes = note(ctx, "nested")
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return notes

    def reply(request):
        return {1: call(note, text="first"), 3: call(risky)}.get(len(request.messages), "Done.")

    return await agent_of(reply, tools=[note, risky]).run("Go.", id="r")


@pytest.mark.parametrize("answer", ["rerun", "supply"])
async def test_after_a_kill_no_write_is_lost_or_doubled(answer):
    with spawned(crashing, True, lease_seconds=1) as process:
        assert await process.ended() == -signal.SIGKILL
    run = await crashing(False)
    run = await (run.rerun() if answer == "rerun" else run.supply(result=[]))
    own = ["own"] if answer == "rerun" else []
    assert await run.store() == {"notes": ["first", *own, "nested"]}


async def test_code_that_a_retry_calls_twice_writes_once():
    outcomes = [ConnectionError(), None]

    @tool
    def flaky(ctx: Context) -> None:
        if error := outcomes.pop(0):
            raise error

    passes = []

    def careful(ctx: Context) -> None:
        passes.append(ctx.store.get("count"))
        ctx.store.increment("count")
        with suppress(RunFailed):
            flaky(ctx)
        note(ctx, "once")
        assert not outcomes

    with pytest.raises(RunFailed) as failed:
        await Workflow("flow").step(careful).run()
    run = await failed.value.run.retry()
    assert (await run.store(), passes) == ({"count": 1, "notes": ["once"]}, [None] * 3)


async def test_a_run_that_its_budget_stops_shows_what_was_written():
    agent = agent_of(call(note, text="a"), call(note, text="b"), "Done.")
    with pytest.raises(RunFailed) as stopped:
        await Workflow("flow").step(agent).run("Go.", budget=tenuto.Budget(calls=1))
    assert await stopped.value.run.store() == {"notes": ["a"]}
    run = await stopped.value.run.retry(budget=tenuto.Budget(calls=3))
    assert await run.store() == {"notes": ["a", "b"]}
