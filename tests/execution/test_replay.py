"""A replay gives each nested call its own result, in the order in which the first walk saw them."""

import asyncio
import contextvars
import importlib.util
import sys
import tempfile
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from datetime import datetime
from unittest.mock import Mock
from uuid import uuid4

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from tenuto import (
    Agent,
    Budget,
    BudgetExceeded,
    Context,
    DefinitionChanged,
    RunFailed,
    TenutoError,
    ToolError,
    Worker,
    Workflow,
    budgets,
    configure,
    conversations,
    prune,
    runs,
    tool,
)
from tenuto.testing import call
from tests.support.ledger import CENT_A_TOKEN, costing
from tests.support.processes import until

pytestmark = pytest.mark.sqlite_only
both = pytest.mark.parametrize("tenuto_database_url", ["sqlite", "postgres"], indirect=True)

clerk = Agent("clerk", instructions=lambda ctx: str(getattr(ctx.deps, "name", ctx.deps)))
writer = Agent("writer")


@tool(approval=True)
async def gate(*, about: list[str] | None = None) -> list[str] | None:
    return about


def flow(function):
    return Workflow("flow").step(function, name="work")


@dataclass
class Tenant:
    name: str
    api_key: str = field(default_factory=lambda: str(time.time_ns()))
    connection: object = field(default_factory=object)
    log: list = field(default_factory=list)


async def by_text(tenant):
    return (await clerk.run("Sum up.", deps=tenant)).output


async def by_object(tenant):
    return (await clerk.run("Sum up.", deps=Tenant(tenant))).output


async def by_instructions(tenant):
    return (await Agent("clerk", instructions=tenant).run("Sum up.")).output


async def by_closure(tenant):
    async def whose() -> str:
        return tenant

    return await tool(whose)()


async def by_metadata(tenant):
    own = Agent("clerk", instructions=lambda ctx: ctx.metadata["tenant"])
    return (await own.run("Sum up.", detach=True, metadata={"tenant": tenant})).output


@both
@pytest.mark.parametrize("ask", [by_text, by_object, by_instructions, by_closure, by_metadata])
async def test_calls_with_one_input_keep_their_own_results_in_any_order(fake, ask):
    model = fake(clerk, lambda request: request.instructions)
    tenants = ["acme", "globex"]

    async def work():
        answers = {tenant: await ask(tenant) for tenant in tenants}
        await gate()
        return answers

    configure(match_seconds=0.05)
    run = await flow(work).run()
    sent = len(model.requests)
    tenants.reverse()

    assert (await run.approve()).output == {"acme": "acme", "globex": "globex"}
    assert len(model.requests) == sent


async def test_a_call_never_continues_the_unfinished_one_of_another_caller(fake):
    @tool(approval=True)
    def pay(ctx: Context) -> str:
        return ctx.deps

    payer, tenants = Agent("payer", tools=[pay]), ["acme", "globex"]
    fake(payer, lambda r: r.messages[-1].content if r.messages[1:] else call(pay))

    async def work():
        return {tenant: (await payer.run("Pay.", deps=tenant)).output for tenant in tenants}

    configure(match_seconds=0.05)
    run = await flow(work).run(id="r")
    tenants.reverse()
    with pytest.raises(DefinitionChanged, match=r"other deps.*step="):
        await run.approve()

    tenants.reverse()
    run = await (await flow(work).run(id="r")).approve()
    assert run.output == {"acme": "acme", "globex": "globex"}


TENANT = contextvars.ContextVar("tenant")


async def with_connection(tenant, **options):
    await clerk.run("Sum up.", deps=object(), **options)


async def with_variable(tenant, **options):
    TENANT.set(tenant)
    await clerk.run("Sum up.", **options)


@pytest.mark.parametrize("ask", [with_connection, with_variable])
async def test_calls_that_differ_in_what_is_not_saved_are_refused_before_the_second(fake, ask):
    model = fake(clerk, lambda request: "Done.")

    async def work(named: bool):
        for tenant in "acme", "globex":
            await ask(tenant, step=tenant if named else None)

    with pytest.raises(RunFailed, match="Give each a step="):
        await flow(work).run(False)
    assert len(model.requests) == 1
    assert (await flow(work).run(True)).usage.calls == 2


async def test_deps_that_a_tool_has_changed_still_find_their_calls(fake):
    def rename(ctx: Context) -> None:
        ctx.deps.name = "renamed"
        ctx.deps.log.append(1)

    agent = Agent("agent", tools=[rename])
    fake(agent, call(rename), "One.", "Two.")

    async def work():
        tenant = Tenant("acme")
        said = [(await agent.run(prompt, deps=tenant)).output for prompt in "ab"]
        return await gate(about=said)

    assert (await (await flow(work).run()).approve()).output == ["One.", "Two."]


async def test_a_nested_call_survives_an_edit_to_its_agent(fake):
    configure(match_seconds=0.05)
    agent = Agent("writer", instructions="Be brief.")
    model = fake(writer, lambda request: request.messages[0].text.upper())

    async def work():
        said = await asyncio.gather(*map(agent.run, "ab"))
        return await gate(about=[run.output for run in said])

    run = await flow(work).run()
    agent = Agent("writer", instructions="Be kind.")

    assert ((await run.approve()).output, len(model.requests)) == (["A", "B"], 2)


async def test_an_agent_that_a_step_builds_survives_an_edit_to_its_module(fake, tmp_path):
    def deploy(instructions):
        file = tmp_path / f"{instructions}.py"
        file.write_text(BUILDS_AN_AGENT.format(instructions))
        spec = importlib.util.spec_from_file_location("builds_an_agent", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.gate = gate
        return flow(module.work)

    configure(match_seconds=0.05)
    model = fake(writer, "Text.")
    await deploy("brief").run(id="r")

    assert (await (await deploy("kind").load("r")).approve()).output == ["Text."]
    assert len(model.requests) == 1


BUILDS_AN_AGENT = """
from tenuto import Agent

async def work():
    return await gate(about=[(await Agent("writer", instructions={!r}).run("a")).output])
"""


@pytest.mark.parametrize("is_prebuilt", [False, True])
async def test_a_namesake_is_not_taken_for_an_edited_agent(fake, is_prebuilt):
    configure(match_seconds=0.05)
    fake(writer, lambda request: request.instructions)
    languages, seen = ["fr", "de"], []
    built = {language: Agent("writer", instructions=language) for language in languages}

    async def work():
        for language in languages:
            agent = built[language] if is_prebuilt else Agent("writer", instructions=language)
            seen.append((language, (await agent.run("Translate.")).output))
            await gate()

    run = await flow(work).run()
    languages.reverse()

    with pytest.raises(DefinitionChanged, match="other definition"):
        await run.approve()
    assert seen == [("fr", "fr")]


class Row:
    def __init__(self, **columns):
        vars(self).update(columns)


class Base(DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)


def expired_row(id):
    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(user := User(id=id))
        session.commit()
    engine.dispose()
    return user


@pytest.mark.parametrize(
    "deps_of",
    [
        lambda n: Row(user=Row(name=f"user {n}")),
        lambda n: Row(account_number=n),
        lambda n: Row(user=expired_row(n)),
        lambda n: Row(shares={"ann": n, "bob": 1 - n}),
        lambda n: Row(limit=n / 10),
        lambda n: Row(grants=[f"area {n}"]),
        lambda n: Row(api_key=f"key {n}"),
        lambda n: Row(tenant=None if n else "acme"),
    ],
)
async def test_an_approval_is_not_used_by_a_caller_that_the_first_walk_never_saw(fake, deps_of):
    everyone, late, paid = [deps_of(0), deps_of(1)], [1], []

    @tool(approval=True)
    def pay(ctx: Context) -> None:
        paid.append(everyone.index(ctx.deps))

    payer = Agent("payer", tools=[pay])
    fake(payer, lambda request: "Done." if request.messages[1:] else call(pay))

    async def one(n):
        await asyncio.sleep(delay if n in late else 0)
        await payer.run("Pay.", deps=everyone[n])

    async def work():
        async with asyncio.TaskGroup() as group:
            for n in range(2):
                group.create_task(one(n))

    delay = 600
    run = await flow(work).run()
    late, delay = [0], 0.1
    run = await run.approve()

    assert (paid, run.status) == ([0], "waiting")


async def test_one_deps_object_that_the_code_changes_is_another_caller_each_time(fake):
    fake(clerk, lambda request: request.instructions)
    tenants = ["acme", "globex"]

    async def work():
        deps, answers = Tenant(""), {}
        for deps.name in tenants:
            answers[deps.name] = (await clerk.run("Sum up.", deps=deps)).output
        await gate()
        return answers

    run = await flow(work).run()
    tenants.reverse()

    assert (await run.approve()).output == {"acme": "acme", "globex": "globex"}


async def test_a_row_is_the_same_caller_when_its_other_columns_change(fake):
    model, user = fake(writer, "Text."), Row(id=7, last_login="Monday", account_balance=100)

    async def work():
        return await gate(about=[(await writer.run("a", deps=Row(user=user))).output])

    await flow(work).run(id="r", deps=user)
    user = Row(id=7, last_login="Tuesday", account_balance=50)
    run = await flow(work).run(id="r", deps=user)

    assert ((await run.approve()).output, len(model.requests)) == (["Text."], 1)


async def test_an_agent_whose_tool_changes_its_own_object_is_the_same_agent(fake):
    class Shell:
        cwd = None

        def cd(self) -> None:
            self.cwd = "/srv"

    shell = Shell()
    shell.cwd = "/"
    model = fake("operator", call("cd"), "Done.")

    async def work():
        return await gate(about=[(await Agent("operator", tools=[shell.cd]).run("Go.")).output])

    run = await flow(work).run()

    assert ((await run.approve()).output, len(model.requests)) == (["Done."], 2)


class Unbound:
    __slots__ = ()

    def __getattribute__(self, name):
        raise RuntimeError("There is no request.")


@pytest.mark.parametrize(
    "make", [Unbound, lambda: weakref.proxy(Row()), lambda: Mock(spec=str)], ids=lambda _: ""
)
async def test_deps_that_cannot_be_looked_into_are_passed_on(fake, make):
    fake(writer, lambda request: "Text.")

    async def work():
        said = [await writer.run("a", deps=make()), await writer.run("b", deps=Row(user=make()))]
        return await gate(about=[run.output for run in said])

    run = await flow(work).run(deps=make())

    assert (await run.approve()).output == ["Text.", "Text."]


async def test_what_is_new_on_every_try_does_not_hide_a_call(fake):
    model = fake(writer, "Text.")

    async def work():
        with tempfile.TemporaryDirectory() as folder:
            deps = Row(tenant="acme", folder=folder, request_id=uuid4(), started_at=datetime.now())
            agent = Agent("writer", instructions=f"It is {datetime.now()}.")
            return await gate(about=[(await agent.run("a", deps=deps)).output])

    assert ((await (await flow(work).run()).approve()).output, len(model.requests)) == (
        ["Text."],
        1,
    )


async def in_tasks(prompts):
    tasks = [asyncio.create_task(writer.run(prompt)) for prompt in prompts]
    return [(await task).output for task in asyncio.as_completed(tasks)]


async def by_waiting(prompts):
    pending, done = {asyncio.create_task(writer.run(prompt)) for prompt in prompts}, []
    while pending:
        ready, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        done += [task.result().output for task in ready]
    return done


async def detached(prompts):
    calls = [writer.run(prompt, detach=True) for prompt in prompts]
    return [(await task).output for task in asyncio.as_completed(calls)]


async def in_threads(prompts):
    def collect():
        with ThreadPoolExecutor(len(prompts)) as pool:
            futures = [pool.submit(writer.run_sync, prompt) for prompt in prompts]
            return [future.result().output for future in as_completed(futures)]

    return await asyncio.to_thread(collect)


@both
@pytest.mark.parametrize("collect", [in_tasks, by_waiting, detached, in_threads])
async def test_saved_calls_finish_in_the_order_in_which_they_first_did(fake, collect):
    first = list("dbeac")
    turns = {prompt: asyncio.Event() for prompt in first}
    turns["d"].set()

    async def reply(request):
        await turns[prompt := request.messages[0].text].wait()
        await asyncio.sleep(0.03)
        for following in first[first.index(prompt) + 1 :][:1]:
            turns[following].set()
        return prompt

    async def work():
        return await gate(about=await collect("abcde"))

    fake(writer, reply)
    run = await flow(work).run()
    shown = run.waits[0].arguments["about"]

    assert (await run.approve()).output == shown
    assert sorted(shown) == list("abcde")


async def test_a_call_that_timed_out_times_out_again_until_a_retry_needs_it(fake):
    released = asyncio.Event()

    async def slow(request):
        await released.wait()
        return "Late."

    async def within_time():
        try:
            return (await asyncio.wait_for(writer.run("a"), 0.3)).output
        finally:
            released.set()

    async def with_fallback():
        try:
            return await gate(about=[await within_time()])
        except TimeoutError:
            return await gate(about=["fallback"])

    model = fake(writer, slow)
    assert (await (await flow(with_fallback).run()).approve()).output == ["fallback"]

    released.clear()
    with pytest.raises(RunFailed, match="TimeoutError") as failed:
        await flow(within_time).run()
    assert ((await failed.value.run.retry()).output, len(model.requests)) == ("Late.", 2)


async def test_futures_that_work_on_their_results_finish_in_the_same_order(fake):
    fake(writer, lambda request: request.messages[0].text)
    seconds = dict(zip("abcdefgh", [0.2, 0.05] * 4, strict=True))

    def one(prompt):
        output = writer.run_sync(prompt).output
        time.sleep(seconds[prompt])
        return output

    def work():
        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(one, prompt) for prompt in seconds]
            return block(about=[future.result() for future in as_completed(futures)])

    run = await flow(work).run()
    seconds = dict(zip("abcdefgh", [0.05, 0.2] * 4, strict=True))

    assert (await run.approve()).output == run.waits[0].arguments["about"]


@tool(approval=True)
def block(*, about: list[str]) -> list[str]:
    return about


@pytest.mark.parametrize("way", ["wait", "future"])
async def test_a_timeout_that_cancels_nothing_runs_out_again(way):
    released, booked = threading.Event(), []

    @tool
    def quote() -> str:
        released.wait()
        return "premium"

    @tool
    def book(what: str) -> str:
        released.set()
        booked.append(what)
        return what

    async def waiting():
        done, _ = await asyncio.wait([asyncio.create_task(quote.acall())], timeout=0.7)
        return await gate(about=[await book.acall("premium" if done else "fallback")])

    def with_a_future():
        with ThreadPoolExecutor() as pool:
            try:
                what = pool.submit(quote).result(timeout=0.7)
            except TimeoutError:
                what = "fallback"
                released.set()
        return block(about=[book(what)])

    configure(match_seconds=0.5)
    run = await flow(waiting if way == "wait" else with_a_future).run()

    assert ((await run.approve()).output, booked) == (["fallback"], ["fallback"])


async def test_an_answered_call_goes_on_while_its_sibling_still_waits(fake):
    fake(writer, lambda request: "Text.")
    ready, paid = asyncio.Event(), []

    @tool(approval=True)
    async def pay(name: str) -> None:
        paid.append(name)

    async def first():
        await ready.wait()
        await pay("first")

    async def second():
        await writer.run("a")
        ready.set()
        await asyncio.sleep(0.05 * len(answered))
        await pay("second")

    async def work():
        await asyncio.gather(first(), second())

    answered = []
    run = await flow(work).run()
    answered += [wait for wait in run.waits if wait.arguments == {"name": "second"}]
    run = await run.approve(answered[0])

    assert (paid, [wait.arguments for wait in run.waits]) == (["second"], [{"name": "first"}])


class Service:
    def __init__(self):
        self.is_down, self.calls = True, []

        @tool
        async def fetch(n: int) -> int:
            self.calls.append(f"fetch {n}")
            if self.is_down:
                raise ConnectionError("503")
            return n

        @tool
        async def audit(note: str) -> str:
            self.calls.append(note)
            if note == "nothing":
                raise ToolError("There is nothing to audit.")
            return note

        self.fetch, self.audit = fetch, audit


@both
@pytest.mark.parametrize("note", ["fixed", "{} fetched", "nothing"])
async def test_a_retry_tries_afresh_the_failures_that_later_calls_followed(note):
    service = Service()

    async def work():
        got = await asyncio.gather(service.fetch(1), service.fetch(2), return_exceptions=True)
        good = [n for n in got if isinstance(n, int)]
        await service.audit("all" if good and note == "nothing" else note.format(len(good)))
        if not good:
            raise RuntimeError("No fetch worked.")
        await gate()
        return sum(good)

    with pytest.raises(RunFailed) as failed:
        await flow(work).run()
    service.is_down = False

    assert (await (await failed.value.run.retry()).approve()).output == 3
    assert service.calls.count("fetch 1") == 2
    assert service.calls.count("fixed") <= 1


async def test_calls_beside_a_retried_one_keep_their_order():
    service, delays = Service(), {1: 0, 2: 0.1, 3: 0.2}

    async def later(n):
        await asyncio.sleep(delays[n])
        return await (service.fetch(n) if n == 1 else service.audit(str(n)))

    async def others():
        return await service.audit(
            str([await n for n in asyncio.as_completed([later(2), later(3)])])
        )

    async def work():
        first, seen = await asyncio.gather(later(1), others(), return_exceptions=True)
        if isinstance(first, Exception):
            raise first
        return await gate(about=[seen])

    with pytest.raises(RunFailed) as failed:
        await flow(work).run()
    service.is_down = False
    delays.update({2: 0.2, 3: 0.1})

    assert (await (await failed.value.run.retry()).approve()).output == service.calls[3:4]
    assert service.calls[4:] == ["fetch 1"]


async def test_a_retried_call_that_then_waits_keeps_its_later_place():
    service = Service()

    async def check():
        return str(await service.fetch(1))

    slow = Workflow("slow").step(check).await_human("go")

    async def first():
        return (await slow.run()).output

    async def second():
        await asyncio.sleep(0.1)
        return await service.audit("second")

    async def work():
        tasks, seen = [asyncio.create_task(each()) for each in (first, second)], []
        for task in tasks:
            task.add_done_callback(seen.append)
        await asyncio.wait(tasks)
        return await gate(about=[task.result() for task in seen])

    with pytest.raises(RunFailed) as failed:
        await flow(work).run()
    service.is_down = False
    run = await (await failed.value.run.retry()).resume("first")

    assert (await run.approve()).output == ["second", "first"]


async def test_a_retry_leaves_a_failure_for_which_a_fallback_has_acted():
    service, bugs = Service(), [ValueError("A bug further down.")]

    async def work():
        try:
            result = await service.fetch(1)
        except RunFailed:
            result = await service.audit("fallback")
        if bugs:
            raise bugs.pop()
        return result

    with pytest.raises(RunFailed) as failed:
        await flow(work).run()
    service.is_down = False

    assert (await failed.value.run.retry()).output == "fallback"
    assert service.calls == ["fetch 1", "fallback"]


@pytest.mark.parametrize("in_thread", [False, True], ids=["task", "thread"])
async def test_what_a_retrys_first_pass_left_running_cannot_act_in_its_second(in_thread):
    service, passes, refused = Service(), [], []
    began_again = threading.Event()

    async def straggle():
        await until(began_again.is_set)
        try:
            await service.audit("once")
        except TenutoError as error:
            refused.append(str(error))

    async def work():
        if passes == ["failed"]:
            left = asyncio.to_thread(asyncio.run, straggle()) if in_thread else straggle()
            passes.append(asyncio.create_task(left))
        elif passes:
            began_again.set()
            await passes[-1]
        else:
            passes.append("failed")
            await asyncio.gather(service.fetch(1), return_exceptions=True)
            await service.audit("caught")
            raise ValueError("A bug further down.")
        await service.fetch(1)
        return await service.audit("once")

    with pytest.raises(RunFailed) as failed:
        await flow(work).run()
    service.is_down = False

    assert (await failed.value.run.retry()).output == "once"
    assert service.calls == ["fetch 1", "caught", "fetch 1", "once"]
    assert "after its step or tool had ended" in refused[0]


@both
async def test_pruning_keeps_a_detached_run_until_its_parent_is_over(fake):
    model = fake(writer, "Paid.")

    async def work():
        return await gate(about=[(await writer.run("Pay.", detach=True)).output])

    run = await flow(work).run()

    assert await prune(0) == 0
    assert ((await run.approve()).output, len(model.requests)) == (["Paid."], 1)
    assert await prune(0) == 2


async def test_a_detached_run_that_was_deleted_is_not_begun_again(fake):
    model = fake(writer, "Paid.")

    async def work():
        await writer.run("Pay.", detach=True, conversation="c")
        await gate()

    run = await flow(work).run()
    await conversations.delete("c")

    with pytest.raises(RunFailed, match="no run with the id"):
        await run.approve()
    assert len(model.requests) == 1


@pytest.mark.parametrize("clock", [time.time, time.time_ns, datetime.now])
async def test_a_detached_run_with_a_clock_in_its_input_is_begun_once(fake, clock):
    configure(match_seconds=0.05)
    model = fake(writer, lambda request: request.messages[0].text[0])

    async def work():
        said = [(await writer.run(f"{n} at {clock()}.", detach=True)).output for n in "ab"]
        return await gate(about=said)

    assert (await (await flow(work).run()).approve()).output == ["a", "b"]
    assert len(model.requests) == 2


async def test_a_detached_run_is_not_taken_for_one_with_other_data(fake):
    configure(match_seconds=0.05)
    model, invoices = fake(writer, "Paid."), iter([100007, 100008])

    async def work():
        await writer.run(f"Pay invoice {next(invoices)}", detach=True)
        await gate()

    with pytest.raises(DefinitionChanged, match="other input"):
        await (await flow(work).run()).approve()
    assert len(model.requests) == 1


async def test_a_detached_run_under_a_key_is_begun_once(fake):
    model = fake(writer, lambda request: "Done.")
    holder = await writer.start("First.", key="daily")

    async def work():
        return await gate(about=[(await writer.start("Second.", key="daily", detach=True)).id])

    run = await flow(work).run()
    async with Worker([writer]):
        await holder.join()

    assert (await run.approve()).output == [holder.id]
    assert (model.prompts, len(await runs.list(name="writer"))) == (["First."], 1)


@both
async def test_a_detached_run_keeps_the_shared_budgets_and_metadata(fake):
    child = Agent("child", max_tokens=4)
    fake(child, lambda request: costing(4), price=CENT_A_TOKEN)

    async def work():
        await child.run("a", detach=True, metadata={"part": 1})
        await child.run("b", detach=True)

    with pytest.raises(BudgetExceeded, match="'acme'"):
        await flow(work).run(budget=[0.01, Budget(0.05, name="acme")], metadata={"tenant": "acme"})

    found = await runs.list(name="child", metadata={"tenant": "acme"})
    assert [run.metadata for run in found] == [{"tenant": "acme"}, {"tenant": "acme", "part": 1}]
    assert str((await budgets.list())[0].spent) == "0.04"
