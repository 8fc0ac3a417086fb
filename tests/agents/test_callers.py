"""Work runs as whoever asked for it, and never with another caller's deps, model or tools."""

import asyncio
import contextvars
from dataclasses import replace
from uuid import uuid4

import pytest

from tenuto import (
    Agent,
    ConfigError,
    Context,
    InputError,
    Middleware,
    NotContinued,
    RunFailed,
    Worker,
    Workflow,
    configure,
    conversations,
    runs,
    tool,
)
from tenuto.messages import Prompt
from tenuto.testing import FakeModel, call, say
from tests.support.processes import until

pytestmark = pytest.mark.both_databases

ROLE = contextvars.ContextVar("role", default="guest")


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("tenuto.journal.runs.wakeups._HEAD_START_SECONDS", 0.2)
    configure(lease_seconds=2)


@tool(approval=True)
def refund(ctx: Context) -> str:
    return f"refunded as {ctx.deps}"


def whoami(ctx: Context) -> str:
    return f"as {ctx.deps}"


def obey(request):
    """Calls the tool that the prompt names, and answers with its result."""
    last = request.messages[-1]
    return call(last.text) if isinstance(last, Prompt) else last.content


def from_metadata(ctx):
    return ctx.metadata["user"]


def sent_by(user):
    return {"conversation": "room", "deps": user, "metadata": {"user": user}}


async def test_a_queued_message_is_rebuilt_as_its_own_sender(fake):
    agent = Agent("support", tools=[refund, whoami], deps=from_metadata)
    fake(agent, obey)
    admins = await agent.run("refund", **sent_by("admin"))
    guests = await agent.run("whoami", **sent_by("guest"))

    await admins.approve()

    assert (await guests.refresh()).output == "as guest"


@pytest.mark.parametrize("factory", [None, lambda: "default"])
async def test_a_queued_message_is_left_for_its_sender_or_else_dropped(fake, factory):
    agent = Agent("support", tools=[refund, whoami], deps=factory)
    fake(agent, obey)
    admins = await agent.run("refund", **sent_by("admin"))
    returning, gone = [await agent.run("whoami", **sent_by(user)) for user in ("ana", "bob")]

    await admins.approve()
    assert (await returning.refresh()).status == "queued"
    assert (await agent.run(id=returning.id, deps="ana")).output == "as ana"
    assert (await agent.run("whoami", **sent_by("admin"))).output == "as admin"

    gone = await gone.refresh()
    assert (gone.status, gone.tool_calls) == ("failed", [])
    assert "Its sender had gone" in gone.error


async def abandon(agent, model, **options):
    sending = asyncio.create_task(agent.run("whoami", id="gone", conversation="room", **options))
    await until(lambda: model.requests)
    sending.cancel()
    await asyncio.wait([sending])


def hanging():
    return FakeModel(lambda request: asyncio.Future(), obey)


async def test_an_abandoned_message_does_not_run_with_the_next_senders_deps():
    agent = Agent("support", model=(model := hanging()), tools=[whoami])
    await abandon(agent, model, deps="guest")

    await agent.run("whoami", **sent_by("admin"))

    assert (await runs.load("gone")).status == "failed"
    said = await conversations.messages("room")
    assert [m.content for m in said if m.kind == "tool_result"] == ["as admin"]


async def test_a_message_sent_with_nothing_gets_nothing_of_the_next_senders():
    def role(ctx: Context) -> str:
        return f"{ctx.deps} {ROLE.get()}"

    agent = Agent("support", model=(model := hanging()), tools=[tool(name="whoami")(role)])
    await abandon(agent, model)
    ROLE.set("admin")
    admins_model = FakeModel("Hello.")

    await agent.run("Hi.", model=admins_model, **sent_by("admin"))

    assert ((await agent.load("gone")).output, len(admins_model.requests)) == ("None guest", 1)


@pytest.mark.parametrize("name", ["support", "other"])
async def test_an_abandoned_message_does_not_run_on_the_next_senders_agent(name):
    guests = Agent("support", model=(model := hanging()))
    await abandon(guests, model)

    await Agent(name, model=FakeModel(obey), tools=[whoami]).run("whoami", conversation="room")

    assert (await runs.load("gone")).status == "failed"


@pytest.mark.parametrize("user", [int, lambda n: {"n": n}, lambda n: object()])
async def test_a_queued_message_does_not_run_on_an_agent_built_for_another_request(fake, user):
    def build(sender):
        def whoami() -> str:
            return str(sender)

        return Agent("support", tools=[refund, whoami])

    fake("support", obey)
    admins = await build(user(1)).run("refund", conversation="room")
    guests = await build(user(2)).run("whoami", conversation="room")

    await admins.approve()

    assert (await guests.refresh()).status == "queued"


async def test_a_message_that_no_longer_fits_the_code_is_dropped(fake):
    @tool(idempotent=True)
    async def sign() -> None:
        await sign_off.run()

    agent, sign_off = Agent("support", tools=[sign]), Workflow("sign_off").await_human("ask")
    fake(agent, call(sign), "Hello.")
    old = await agent.run("Sign.", conversation="room")
    await old.resume("Yes.", proceed=False)
    sign_off = Workflow("sign_off").await_human("renamed")

    assert (await agent.run("Hi.", conversation="room")).output == "Hello."
    assert (await runs.load(old.id)).status == "failed"


@pytest.mark.parametrize(("factory", "status"), [(None, "failed"), (from_metadata, "completed")])
async def test_an_abandoned_message_does_not_hold_up_one_for_a_worker(factory, status):
    agent = Agent("support", model=(model := hanging()), tools=[whoami], deps=factory)
    await abandon(agent, model, deps="guest", metadata={"user": "guest"})
    later = await agent.start("whoami", conversation="room", metadata={"user": "admin"})

    async with Worker([agent]):
        await later.join()

    gone = await agent.load("gone")
    assert gone.status == status
    assert [use.result for use in gone.tool_results] == (["as guest"] if factory else [])


async def test_only_a_factory_that_takes_the_context_stands_in_for_passed_deps(fake):
    fake("support", obey)
    fixed = Agent("support", tools=[refund], deps=lambda: "default")
    run = await fixed.run("refund", deps="acme", metadata={"user": "acme"})

    with pytest.warns(NotContinued, match="its deps"):
        await (await fixed.load(run.id)).approve()
    with pytest.raises(InputError, match="takes the Context"):
        await fixed.run(id=run.id)

    rebuilding = Agent("support", tools=[refund], deps=from_metadata)
    assert (await rebuilding.run(id=run.id)).output == "refunded as acme"


async def test_a_queued_branch_gets_its_callers_deps_or_is_refused():
    def fan_out(factory):
        return Workflow("flow", deps=factory).map(lambda ctx: ctx.deps, queue="default")

    rebuilding = fan_out(from_metadata)
    async with Worker([rebuilding]):
        run = await rebuilding.run([1], deps="acme", metadata={"user": "acme"})

    assert run.output == ["acme"]
    with pytest.raises(RunFailed, match="takes the Context"):
        await fan_out(lambda: "default").run([1], deps="acme")
    with pytest.raises(RunFailed, match="deps of a nested call"):
        await Workflow("outer").step(lambda: rebuilding.run_sync([1], deps="acme").output).run()


@pytest.mark.sqlite_only
def test_a_factory_takes_the_context_or_nothing():
    with pytest.raises(ConfigError, match="may take a Context, and nothing else"):
        Agent("support", deps=lambda ctx, pool: pool)


def by_role():
    return [refund, whoami] if ROLE.get() == "admin" else [refund]


async def test_tools_are_listed_for_each_invocation(fake):
    agent = Agent("support", tools=by_role)
    model = fake(agent, obey)
    answers = []
    for role in "admin", "guest":
        ROLE.set(role)
        answers.append((await agent.run("whoami", deps=role)).output)

    assert answers == ["as admin", "There is no such tool. Your tools: refund."]
    assert [spec.name for spec in model.requests[-1].tools] == ["refund"]


async def test_an_invocation_gains_no_tool_from_its_approver(fake):
    agent = Agent("support", tools=by_role)
    fake(agent, call(refund), call(whoami), obey)
    run = await agent.run("Refund me.")
    ROLE.set("admin")

    assert (await run.approve()).output == "There is no such tool. Your tools: refund."


async def test_an_approver_lends_no_tool_to_a_later_delegate_or_under_the_same_name(fake):
    def tools():
        role = ROLE.get()

        @tool(approval=True)
        def mail() -> str:
            return f"sent as {role}"

        return [mail, helper]

    helper, agent = Agent("helper", tools=by_role), Agent("support", tools=tools)
    fake(helper, obey)
    fake(agent, call("mail"), call("helper", task="whoami"), "Done.")
    run = await agent.run("Go.")
    ROLE.set("admin")

    run = await (await agent.load(run.id)).approve()

    results = [use.result for use in run.tool_results]
    assert results[:2] == ["sent as guest", "There is no such tool. Your tools: refund."]


async def test_a_run_waits_for_the_tools_that_only_its_sender_is_given(fake):
    clerk = contextvars.ContextVar("clerk")
    agent = Agent("support", tools=lambda: [refund] if clerk.get() else [])
    fake(agent, obey)

    async def as_a_clerk(work):
        clerk.set(True)
        return await work

    run = await asyncio.create_task(as_a_clerk(agent.run("refund")))
    with pytest.warns(NotContinued, match="the tools that its sender was given"):
        assert (await (await agent.load(run.id)).approve()).status == "queued"
    with pytest.raises(InputError, match="a worker does not have"):
        await asyncio.create_task(as_a_clerk(agent.start("refund")))

    assert (await as_a_clerk(agent.run(id=run.id))).output == "refunded as None"


class Client:
    def __init__(self, token):
        self.client_id, self._token = uuid4().hex, token

    def delete(self) -> str:
        return f"with {self._token}"


async def test_an_approver_lends_no_key_inside_a_tool(fake):
    agent = Agent("support", tools=lambda: [tool(approval=True)(Client(ROLE.get()).delete)])
    fake(agent, obey)
    ROLE.set("ana's key")
    run = await agent.run("delete")

    ROLE.set("the admin's key")
    with pytest.warns(NotContinued):
        await run.approve()
    ROLE.set("ana's key")

    assert (await agent.run(id=run.id)).output == "with ana's key"


async def test_tools_that_are_new_each_time_belong_to_nobody(fake):
    agent = Agent("support", tools=lambda: [tool(approval=True)(Client("a key").delete)])
    fake(agent, obey)

    assert (await (await agent.run("delete")).approve()).output == "with a key"


class Hide(Middleware):
    async def model(self, ctx, request, proceed):
        return await proceed(replace(request, tools=request.tools[:1]))


async def test_a_tool_that_middleware_left_out_is_unknown_on_replay_too(fake):
    agent = Agent("support", tools=[refund, tool(alone=True)(whoami)], middleware=[Hide()])
    fake(agent, [call(refund), call(whoami), call("typo")], "Done.")

    run = await (await agent.run("Go.")).approve()

    unknown = "There is no such tool. Your tools: refund."
    assert [use.result for use in run.tool_results] == ["refunded as None", unknown, unknown]


@pytest.mark.parametrize("same", [{"id": "report-12"}, {"key": "report"}])
async def test_another_tenant_does_not_get_a_run_by_its_id_or_key(fake, same):
    agent = Agent("support", tools=[refund])
    fake(agent, obey)
    run = await agent.run("refund", metadata={"tenant": "acme"}, **same)

    for begin in agent.run, agent.start:
        with pytest.raises(InputError, match="other metadata under 'tenant'") as refused:
            await begin("refund", metadata={"tenant": "globex"}, **same)
        assert "acme" not in str(refused.value)
    with pytest.raises(InputError, match="other metadata"):
        await agent.run(id=run.id, metadata={"tenant": "globex"})
    assert (await agent.run("refund", metadata={"tenant": "acme"}, **same)).id == run.id


async def test_an_id_belongs_to_the_caller_in_the_deps_and_not_to_one_request(fake):
    agent = Agent("support", tools=[whoami])
    fake(agent, lambda request: "Done.")

    async def deliver(tenant, number):
        deps = {"tenant": tenant, "note": f"try {number}"}
        return await agent.run("Go.", id="hook", deps=deps, metadata={"request_id": number})

    await deliver("acme", 1)

    assert (await deliver("acme", 2)).usage.calls == 1
    with pytest.raises(InputError, match=r"other deps\.tenant"):
        await deliver("globex", 3)


class Guard(Middleware):
    async def run(self, ctx, prompt, proceed):
        answer = await proceed(prompt)
        if prompt.text == "raise":
            raise ValueError("Blocked.")
        return answer if prompt.text == "pass" else "Withheld."


async def test_a_reply_that_a_guardrail_withholds_is_not_in_the_runs_text(fake):
    agent = Agent("support", middleware=[Guard()])
    fake(agent, lambda request: say("The code is 1234.", reasoning="It is 1234."))

    replaced, passed = await agent.run("replace"), await agent.run("pass")
    with pytest.raises(RunFailed) as failed:
        await agent.run("raise")

    assert (replaced.text, replaced.reasoning) == ("Withheld.", "")
    assert (await runs.load(replaced.id)).text == "Withheld."
    assert (passed.text, failed.value.run.text) == ("The code is 1234.", "")
