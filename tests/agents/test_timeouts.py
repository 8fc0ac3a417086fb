"""`@tool(timeout=)` and `@tool(read_only=)`."""

import asyncio
import threading
from concurrent.futures import Future
from decimal import Decimal

import pytest

from tenuto import Agent, ConfigError, Context, Middleware, TenutoError, Workflow, tool
from tenuto.execution.metering.holding import Hold
from tenuto.messages import ToolResult
from tenuto.testing import FakeModel, call

SHORT = 0.05


def calling(each, **options):
    def respond(request):
        last = request.messages[-1]
        return last.content if isinstance(last, ToolResult) else call(each.name)

    return Agent("clerk", model=FakeModel(respond), tools=[each], **options)


async def test_an_async_tool_is_cancelled_and_the_model_is_told():
    @tool(timeout=SHORT, read_only=True)
    async def search(ctx: Context) -> str:
        ctx.store["half"] = "done"
        return await asyncio.Future()

    run = await calling(search).run("Go.")
    assert run.output == "search did not finish within 0.05 seconds."
    assert (search.idempotent, run.tool_results[0].is_error, await run.store()) == (True, True, {})


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_that_is_in_time_works_as_any_other(is_async):
    helper = Agent("helper", model=FakeModel("helped"))

    def blocking(ctx: Context) -> str:
        ctx.charge(0.01)
        ctx.store["note"] = helper.run_sync("Help.").output
        return "ok"

    async def awaiting(ctx: Context) -> str:
        return await asyncio.to_thread(blocking, ctx)

    run = await calling(tool(timeout=600, price=0.05)(awaiting if is_async else blocking)).run("?")
    assert (run.output, run.cost, await run.store()) == ("ok", Decimal("0.01"), {"note": "helped"})


@pytest.mark.both_databases
@pytest.mark.parametrize("answer", ["supply", "rerun"])
async def test_a_late_thread_leaves_its_call_in_doubt_and_can_do_nothing_to_the_run(answer):
    may_go_on, refused, model = threading.Event(), Future(), FakeModel("never")
    helper = Agent("helper", model=model)

    def pay(ctx: Context) -> str:
        ctx.store["early"] = True
        may_go_on.wait()
        errors = 0
        for act in (
            lambda: helper.run_sync("Help."),
            lambda: ctx.charge(5),
            lambda: ctx.store.update(late=True),
        ):
            try:
                act()
            except TenutoError:
                errors += 1
        refused.set_result(errors)
        return "late"

    run = await calling(tool(timeout=SHORT, price=0.01)(pay)).run("Pay.")
    may_go_on.set()
    [wait] = run.waits
    assert (wait.kind, "within 0.05 seconds" in wait.reason) == ("outcome", True)
    assert await asyncio.wrap_future(refused) == 3

    again = await calling(tool(name="pay", timeout=600)(lambda: "paid")).load(run.id)
    run = await (again.supply(result="paid") if answer == "supply" else again.rerun())
    assert (run.output, await run.store(), model.requests) == ("paid", {}, [])
    assert run.cost == run.estimated_cost == Decimal("0.01")


async def test_a_nested_call_under_way_is_finished_and_a_rerun_gets_its_result():
    async def after_the_timeout(request):
        await has_timed_out.wait()
        return "helped"

    has_timed_out, model = asyncio.Event(), FakeModel(after_the_timeout)
    helper = Agent("helper", model=model)

    async def work() -> str:
        try:
            return (await helper.run("Help.")).output
        finally:
            has_timed_out.set()

    run = await calling(tool(timeout=1)(work)).run("Go.")
    run = await (await calling(tool(timeout=600)(work)).load(run.id)).rerun()
    assert (run.output, len(model.requests)) == ("helped", 1)


async def test_middleware_may_still_make_calls_after_a_timeout():
    audit = Agent("audit", model=FakeModel("noted"))

    class Audit(Middleware):
        async def tool(self, ctx, call, proceed):
            try:
                return await proceed(call)
            except TenutoError:
                return (await audit.run("It was late.")).output

    @tool(timeout=SHORT, idempotent=True)
    async def search() -> str:
        return await asyncio.Future()

    assert (await calling(search, middleware=[Audit()]).run("Go.")).output == "noted"


async def test_waiting_for_a_hold_or_a_person_takes_none_of_the_time(monkeypatch):
    loop, take = asyncio.get_running_loop(), Hold.take
    real_time, skipped = loop.time, []
    monkeypatch.setattr(loop, "time", lambda: real_time() + 120 * len(skipped))

    async def slowly(*args):
        skipped.append(True)
        await asyncio.sleep(0.01)
        return await take(*args)

    monkeypatch.setattr(Hold, "take", slowly)
    helper = Agent("helper", model=FakeModel("helped"))
    confirm = tool(name="confirm", approval=True)(lambda: "confirmed")

    @tool(timeout=100)
    async def work() -> str:
        return f"{(await helper.run('Help.')).output} and {await confirm.acall()}"

    run = await calling(work).run("Go.")
    skipped.append(True)
    assert (await run.approve()).output == "helped and confirmed"


async def test_a_workflows_step_that_times_out_is_in_doubt():
    @tool(timeout=SHORT)
    async def pay(amount: int) -> int:
        return await asyncio.Future()

    run = await Workflow("w").step(pay).run({"amount": 3})
    assert (await run.supply(result=3)).output == 3


def test_bad_options_are_refused():
    for options in {"timeout": 0}, {"timeout": "30"}, {"final": "yes"}, {"read_only": 1}:
        with pytest.raises(ConfigError, match=next(iter(options))):
            tool(name="t", **options)(lambda: "x")
