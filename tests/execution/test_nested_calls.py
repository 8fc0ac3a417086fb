"""Agents and tools that plain Python calls inside a run."""

import asyncio
import itertools

import pytest

from tenuto import (
    Agent,
    Budget,
    BudgetExceeded,
    DefinitionChanged,
    InputError,
    RunFailed,
    TenutoError,
    ToolError,
    Workflow,
    configure,
    runs,
    tool,
)
from tenuto.testing import call, fail
from tests.support.processes import until

writer = Agent("writer")


@pytest.fixture
def writing(fake):
    return fake(writer, lambda request: request.messages[0].text.upper())


@tool(approval=True)
async def gate() -> str:
    return "Open."


def flow(function):
    return Workflow("flow").step(function, name="work")


async def text(prompt, **options):
    return (await writer.run(prompt, **options)).output


async def test_a_nested_run_reports_its_own_part_and_is_not_repeated(writing):
    async def work():
        first, second = await writer.run("a"), await writer.run("a")
        await gate()
        return [first.output, first.path, second.path, second.usage.calls]

    run = await (await flow(work).run()).approve()
    assert run.output == ["A", "work/writer@1", "work/writer@2", 1]
    assert run.usage.calls == len(writing.requests) == 2
    assert len(await runs.list()) == 1


async def test_concurrent_calls_get_their_own_results_in_whatever_order_they_replay(writing):
    delays = [0, 0.02, 0.04]

    async def later(prompt, delay):
        await asyncio.sleep(delay)
        return await text(await text(prompt) + "x")

    async def work():
        results = await asyncio.gather(*map(later, "abc", delays))
        await gate()
        return results

    run = await flow(work).run()
    delays.reverse()
    assert (await run.approve()).output == ["AX", "BX", "CX"]
    assert len(writing.requests) == 6


async def gathered(*calls):
    return await asyncio.gather(*calls)


async def gathered_with_errors(*calls):
    return [str(end) for end in await asyncio.gather(*calls, return_exceptions=True)]


async def grouped(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in calls]
    return [task.result() for task in tasks]


together = pytest.mark.parametrize("join", [gathered, gathered_with_errors, grouped])


def reply_once(condition):
    """A model call that is still in flight until `condition()` is true."""

    async def reply(request):
        await until(condition)
        return "Slow."

    return reply


@together
async def test_a_wait_neither_cancels_a_paid_call_nor_becomes_a_result(fake, join):
    fake(writer, reply_once(runs.waits))

    async def work():
        return await join(text("a"), gate())

    run = await flow(work).run()
    assert (run.status, run.text) == ("waiting", "Slow.")
    run = await run.approve()
    assert (run.output, run.usage.calls) == (["Slow.", "Open."], 1)


@together
async def test_a_budget_stop_cannot_be_swallowed(writing, join):
    async def work():
        return await join(text("a"), text("b"))

    with pytest.raises(BudgetExceeded) as failed:
        await flow(work).run(budget=Budget(calls=1))
    assert (await failed.value.run.retry(budget=Budget(calls=2))).output == ["A", "B"]


@pytest.mark.parametrize("join", [gathered, grouped])
async def test_a_failure_lets_its_sibling_finish_and_only_it_is_retried(fake, join):
    has_failed = asyncio.Event()
    model = fake(writer, reply_once(has_failed.is_set))
    fake("flaky", fail("No quota.", retryable=False), "Fine.")

    async def flaky():
        return (await Agent("flaky").run("b")).output

    async def work():
        try:
            return await join(text("a"), flaky())
        finally:
            has_failed.set()

    with pytest.raises(RunFailed, match=r"work/flaky@1.*No quota") as failed:
        await flow(work).run()
    assert (await failed.value.run.retry()).output == ["Slow.", "Fine."]
    assert len(model.requests) == 1


async def test_a_failure_that_the_code_handled_replays_as_that_failure(writing):
    tries = []

    @tool
    async def find() -> str:
        tries.append(1)
        raise ToolError("Not found.")

    async def work():
        try:
            found = await find()
        except ToolError as error:
            found = await text(str(error))
        return [found, await gate()]

    run = await (await flow(work).run()).approve()
    assert (run.output, tries) == (["NOT FOUND.", "Open."], [1])


async def test_a_call_that_the_code_abandons_is_still_saved(fake):
    is_abandoned = asyncio.Event()
    fake(writer, reply_once(is_abandoned.is_set))

    async def work():
        abandoned = asyncio.create_task(text("a"))
        await asyncio.sleep(0)
        abandoned.cancel()
        is_abandoned.set()

    assert (await flow(work).run()).text == "Slow."


async def test_blocking_code_in_a_tool_joins_the_run_and_is_suspended_not_crashed(fake, writing):
    paid = []

    @tool(approval=True)
    def pay(amount: int) -> int:
        paid.append(amount)
        return amount

    def handle() -> list:
        return [writer.run_sync("a").output, asyncio.run(text("b")), pay(3)]

    fake("clerk", call(handle), "Done.")
    run = await (await Agent("clerk", tools=[handle]).run("Go")).approve()
    assert (run.tool_results[0].result, paid, run.usage.calls) == (["A", "B", 3], [3], 4)


async def test_a_side_effect_is_not_run_again_because_its_arguments_changed():
    configure(match_seconds=0.05)
    paid, amounts = [], iter([1, 2, 1])

    @tool
    async def pay(amount: int) -> None:
        paid.append(amount)

    async def work():
        await pay(next(amounts))
        await gate()

    workflow = flow(work)
    run = await workflow.run(id="r")
    with pytest.raises(DefinitionChanged, match="'work/pay@1' was called with other input"):
        await run.approve()
    assert ((await workflow.run(id="r")).status, paid) == ("completed", [1])


async def test_a_set_is_the_same_argument_in_any_order():
    orders = iter([{0, 8}, {8, 0}])

    @tool
    async def total(numbers: set[int]) -> int:
        return sum(numbers)

    async def work():
        return [await total(next(orders)), await gate()]

    assert (await (await flow(work).run()).approve()).output == [8, "Open."]


async def test_step_names_a_call_whose_input_varies(writing):
    clock = itertools.count()

    async def work():
        return [await text(f"at {next(clock)}", step="draft"), await gate()]

    assert (await (await flow(work).run()).approve()).output == ["AT 0", "Open."]


async def test_step_never_hands_one_agent_the_result_of_another(writing):
    agents = iter([writer, Agent("critic")])

    async def work():
        await next(agents).run("a", step="draft")
        await gate()

    with pytest.raises(DefinitionChanged, match="was a call to 'writer', not 'critic'"):
        await (await flow(work).run()).approve()


async def test_a_detached_run_is_begun_once_outside_the_budget(writing):
    async def work():
        return [(await writer.run("a", detach=True)).id, await gate()]

    run = await (await flow(work).run(budget=Budget(calls=0))).approve()
    assert (await writer.load(run.output[0])).output == "A"
    assert (run.usage.calls, len(writing.requests)) == (0, 1)


async def test_a_nested_calls_own_budget_can_be_caught(writing):
    async def work():
        with pytest.raises(BudgetExceeded):
            await text("a", budget=Budget(calls=0))
        return await text("b")

    assert (await flow(work).run()).output == "B"


@pytest.mark.sqlite_only
async def test_misuse_is_named(writing):
    @tool
    def blocking() -> None: ...

    async def work():
        with pytest.raises(InputError, match="detach=True"):
            await text("a", id="mine")
        await text("a", step="one")
        with pytest.raises(InputError, match="Two calls here have step='one'"):
            await text("b", step="one")
        with pytest.raises(TenutoError, match="await the call"):
            writer.run_sync("a")
        blocking()

    with pytest.raises(RunFailed, match="without `await`"):
        await flow(work).run()
