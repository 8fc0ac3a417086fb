"""`parallel` and `map` in one process."""

import asyncio
import itertools
from collections import Counter

import pytest
from pydantic import BaseModel

from tenuto import Agent, BudgetExceeded, Failed, Price, RunFailed, Step, Workflow


class Task(BaseModel):
    number: int


async def test_branches_run_side_by_side_each_with_its_own_prompt(fake):
    both = asyncio.Barrier(2)

    async def meet(request):
        await asyncio.wait_for(both.wait(), 60)
        return request.messages[-1].text.upper()

    a, b = Agent("a"), Agent("b")
    fake(a, meet), fake(b, meet)
    flow = (
        Workflow("w")
        .parallel(Step(a, "a {{ input }}"), Step(b, "b {{ input }}"))
        .step(lambda s: [s[a], s["b"], s.previous])
    )

    assert (await flow.run("x")).output == ["A X", "B X", {"a": "A X", "b": "B X"}]


async def test_retry_repeats_only_the_branch_that_failed(fake):
    a, b = Agent("a"), Agent("b")
    fake(a, "kept"), fake(b, ValueError("down"), "mended")

    with pytest.raises(RunFailed, match="down") as failed:
        await Workflow("w").parallel(a, b).run("x")

    assert failed.value.run.outputs == {"a": "kept"}
    assert (await failed.value.run.retry()).output == {"a": "kept", "b": "mended"}


async def test_a_collected_failure_is_an_output_and_is_not_retried():
    ran = Counter()

    def broken():
        ran["broken"] += 1
        raise ValueError("down")

    def after(state):
        ran["after"] += 1
        assert ran["after"] > 1
        return isinstance(state[broken], Failed)

    flow = Workflow("w").parallel(broken, lambda: 1, collect_failures=True).step(after)
    with pytest.raises(RunFailed) as failed:
        await flow.run()
    run = await failed.value.run.retry()

    assert (run.output, ran["broken"]) == (True, 1)
    assert run.outputs["broken"] == Failed("ValueError", "ValueError: down")


async def test_an_item_that_cannot_even_begin_is_collected_too():
    inner = Workflow("inner", input=Task).step(lambda s: s.input.number)
    flow = Workflow("w").map(inner, lambda s: s.item["task"], collect_failures=True)

    good, misfit, missing = (await flow.run([{"task": {"number": 1}}, {"task": {}}, {}])).output

    assert (good, misfit.type, missing.type) == (1, "InputError", "KeyError")


async def test_the_budget_of_the_run_is_never_collected_but_that_of_a_branch_is(fake):
    dear = Agent("dear")
    fake(dear, "paid", price=Price(input=1000, output=1000))

    capped = Workflow("w").parallel(Step(dear, budget=0.01), collect_failures=True)
    assert (await capped.run("x", budget=100)).output["dear"].type == "BudgetExceeded"
    with pytest.raises(BudgetExceeded):
        await Workflow("w").parallel(dear, collect_failures=True).run("x", budget=0.01)


async def test_a_map_keeps_input_order_within_its_concurrency():
    running, most, last_done = 0, 0, asyncio.Event()

    async def double(number: int) -> int:
        nonlocal running, most
        running += 1
        most = max(most, running)
        if number == 0:
            await asyncio.wait_for(last_done.wait(), 60)
        if number == 11:
            last_done.set()
        await asyncio.sleep(0)
        running -= 1
        return number * 2

    run = await Workflow("w").map(double, concurrency=2).run(list(range(12)))

    assert (run.output, most) == (list(range(0, 24, 2)), 2)


async def test_a_map_has_item_and_index_and_may_be_empty(fake):
    writer = Agent("writer")
    fake(writer, lambda request: request.messages[-1].text)
    flow = Workflow("w").map(writer, "{{ index }}:{{ item }}")

    assert (await flow.run(["a", "a"])).output == ["0:a", "1:a"]
    assert (await flow.run([])).output == []


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ("text", "needs a list, not str"),
        ({"a": 1}, "needs a list, not dict"),
        (Task(number=1), "needs a list, not Task"),
        (None, "needs a list, not NoneType"),
        (itertools.count(), "more than max_items=3"),
    ],
)
async def test_a_map_refuses_what_is_not_a_short_list_before_any_item_runs(listed, message):
    ran = []
    flow = Workflow("w").map(lambda item: ran.append(item), over=lambda s: listed, max_items=3)

    with pytest.raises(RunFailed, match=message):
        await flow.run()
    assert ran == []


@pytest.mark.parametrize("later", [[Task(number=9)], OSError("gone")])
async def test_a_replay_maps_over_the_saved_list(later):
    lists = iter([[Task(number=1), Task(number=2)], later])
    seen = []

    def listed(state):
        if isinstance(found := next(lists), Exception):
            raise found
        return found

    def work(task):
        seen.append(task)
        assert len(seen) > 1
        return task

    flow = Workflow("w").map(work, over=listed, concurrency=1)
    with pytest.raises(RunFailed) as failed:
        await flow.run()

    assert (await failed.value.run.retry()).output == [Task(number=1), Task(number=2)]


async def test_every_item_can_wait_however_few_run_at_once():
    ask = Workflow("ask").await_human("ok", reason="Take {{ input }}?")
    run = await Workflow("w").map(ask, concurrency=1).run(["a", "b", "c"])

    for wait in reversed(run.waits):
        run = await run.resume(wait.reason, wait=wait)

    assert run.output == ["Take a?", "Take b?", "Take c?"]


@pytest.mark.parametrize("how", ["parallel", "gather"])
async def test_branches_that_replay_in_reverse_order_each_get_their_own_results(fake, how):
    echo = Agent("echo")
    model = fake(echo, lambda request: request.messages[-1].text.upper())
    order, turn, has_replayed = ["a", "b", "c"], asyncio.Condition(), False

    async def branch(name: str) -> str:
        async with turn:
            await turn.wait_for(lambda: order[0] == name)
            answer = (await echo.run(name)).output
            order.pop(0)
            turn.notify_all()
        if not has_replayed:
            await asyncio.Future()
        return answer

    async def gather() -> dict[str, str]:
        return dict(zip("abc", await asyncio.gather(*map(branch, "abc")), strict=True))

    flow = Workflow("w").parallel(*(Step(branch, name, name=name) for name in "abc"))
    flow = flow if how == "parallel" else Workflow("w").step(gather)
    first = asyncio.create_task(flow.run(id="r"))
    async with turn:
        await turn.wait_for(lambda: not order)
    first.cancel()
    await asyncio.wait([first])
    order, has_replayed = ["c", "b", "a"], True

    assert (await flow.run(id="r")).output == {"a": "A", "b": "B", "c": "C"}
    assert model.prompts == ["a", "b", "c"]
