"""Tool approvals, wherever the call is."""

import asyncio
from decimal import Decimal

import pytest

from tenuto import (
    Agent,
    AnswerRefused,
    ConfigError,
    Delegate,
    Review,
    Ruling,
    RunFailed,
    ToolError,
    Workflow,
    runs,
    tool,
)
from tenuto.testing import call


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda amount: amount >= 10)
    def pay(amount: Decimal) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay


@pytest.fixture
def clerk(pay):
    return Agent("clerk", tools=[pay])


async def test_a_wait_three_agents_deep_shows_at_the_root(fake, clerk, pay, paid):
    b = Agent("b", tools=[clerk])
    a = Agent("a", tools=[b])
    fake(a, call(b, task="Pay"), "a done"), fake(b, call(clerk, task="Pay"), "b done")
    fake(clerk, call(pay, amount=10), "done")

    [wait] = (await a.run("Pay", id="r")).waits
    assert (wait.kind, wait.name, wait.arguments, paid) == ("approval", "pay", {"amount": 10}, [])
    run = await (await a.load("r")).approve(wait.id, by="ana")

    assert (run.output, paid, run.answers[0].by) == ("a done", [10], "ana")


async def test_a_waiting_agent_has_taken_as_long_as_the_work_under_it(fake, clerk, pay):
    boss = Agent("boss", tools=[clerk])
    fake(boss, call(clerk, task="Pay")), fake(clerk, call(pay, amount=10))

    root = (await boss.run("Pay")).tree

    [turn] = root.children
    assert root.seconds > turn.children[0].seconds > 0


async def test_three_gated_calls_are_answered_in_any_order(fake, clerk, pay, paid):
    model = fake(clerk, [call(pay, amount=n) for n in (10, 20, 30)], "done")
    run = await clerk.run("Pay")
    first, second, third = (wait.id for wait in run.waits)

    run = await run.approve(third)
    run = await run.deny(first, reason="Paid last week.")
    assert ([wait.id for wait in run.waits], paid) == ([second], [30])
    await run.approve(second)

    assert [(result.content, result.is_error) for result in model.tool_results] == [
        ("The call to pay was denied. Paid last week.", True),
        ("paid 20", False),
        ("paid 30", False),
    ]


async def test_after_a_reload_the_model_gets_every_call_with_its_result(fake, clerk, pay, paid):
    model = fake(clerk, *(call(pay, amount=n) for n in (1, 2, 30)), "done")
    await clerk.run("Pay", id="r")

    await (await clerk.load("r")).approve()

    _, *history = model.requests[-1].messages
    pairs = zip(history[::2], history[1::2], strict=True)
    assert [(r.tool_calls[0].id == result.call_id, result.content) for r, result in pairs] == [
        (True, f"paid {n}") for n in (1, 2, 30)
    ]
    assert paid == [1, 2, 30]


@pytest.mark.parametrize("name", [None, "pay"])
async def test_an_approval_covers_one_call_even_if_it_is_sent_twice(fake, clerk, pay, paid, name):
    fake(clerk, call(pay, amount=10), call(pay, amount=10), "done")
    seen = await clerk.run("Pay")
    run = await seen.approve(name)

    with pytest.raises(AnswerRefused, match="already been answered"):
        await seen.approve(name)

    assert (run.status, paid) == ("waiting", [10])
    assert run.waits[0].id != seen.waits[0].id


async def test_edited_arguments_are_validated_used_and_shown_to_the_model(fake, clerk, pay, paid):
    model = fake(clerk, call(pay, amount=100), "done")
    run = await clerk.run("Pay")

    for handle in run, await runs.load(run.id):
        for bad in {}, {"amount": []}, {"amount": 5, "to": "me"}:
            with pytest.raises(AnswerRefused, match="does not fit 'pay'"):
                await handle.approve(arguments=bad)
    run = await run.approve(arguments={"amount": Decimal("40.50")})

    assert (paid, run.tool_calls[0].arguments) == ([Decimal("40.50")], {"amount": "40.50"})
    assert model.tool_results[0].content["approver_changed_arguments_to"] == {"amount": "40.50"}


async def test_a_delegation_can_need_approval(fake):
    child = Agent("child")
    parent = Agent("parent", tools=[Delegate(child, approval=True)])
    fake(parent, call(child, task="Everything"), "done")
    model = fake(child, "ok")

    await (await parent.run("Go")).approve(arguments={"task": "Less"})

    assert model.prompts == ["Less"]


@pytest.mark.parametrize(
    "build",
    [
        lambda w, clerk: w.route(lambda s: "a", {"a": clerk}),
        lambda w, clerk: w.when(lambda s: True, clerk),
        lambda w, clerk: w.parallel(clerk, lambda: 1),
        lambda w, clerk: w.map(clerk, over=lambda s: ["Pay"]),
        lambda w, clerk: w.evaluate(clerk, until=bool),
        lambda w, clerk: w.debate([lambda _: "no", clerk], judge=lambda _: {"converged": True}),
        lambda w, clerk: w.step(Workflow("inner").step(clerk)),
        lambda w, clerk: w.step(lambda: clerk.run_sync("Pay").output),
        lambda w, clerk: w.when(lambda s: clerk.run_sync("Pay").output, lambda: 1),
    ],
    ids=["route", "when", "parallel", "map", "evaluate", "debate", "nested", "code", "condition"],
)
async def test_a_tool_waits_inside_any_step(fake, clerk, pay, paid, build):
    fake(clerk, call(pay, amount=10), "done")
    run = await build(Workflow("w"), clerk).run("Pay")

    with pytest.raises(AnswerRefused, match="does not fit"):
        await run.approve(arguments={"amount": "lots"})
    assert paid == []
    run = await run.approve()

    assert (run.status, paid) == ("completed", [10])


async def test_each_round_of_a_loop_asks_again(fake, clerk, pay, paid):
    critic, judge = Agent("critic", output=Review), Agent("judge", output=Ruling)
    fake(clerk, *[reply for n in (10, 20, 30, 40) for reply in (call(pay, amount=n), "done")])
    fake(critic, lambda request: Review(feedback="Again", score=1, approved=False))
    fake(judge, lambda request: Ruling(conclusion="", converged=False))
    run = await (
        Workflow("w")
        .evaluate(clerk, evaluator=critic, max_iterations=2)
        .debate([clerk, lambda _: "no"], judge=judge, max_rounds=2)
        .run("Pay")
    )

    for answer in "approve", "deny", "deny", "approve":
        run = await getattr(run, answer)()

    assert (run.status, paid) == ("completed", [10, 40])


async def test_a_workflow_that_is_a_tool_can_wait_for_a_person(fake):
    ask = Workflow("ask").await_human("answer", reason="{{ input }}", schema=int)
    boss = Agent("boss", tools=[ask])
    model = fake(boss, call(ask, task="How many?"), "done")

    run = await boss.run("Go")
    assert run.waits[0].reason == "How many?"
    await run.resume(3)

    assert model.tool_results[0].content == 3


async def test_a_function_step_calls_a_tool_directly_and_can_handle_a_denial(pay, paid):
    def settle() -> list[str]:
        small = pay(Decimal(1))
        try:
            return [small, pay(Decimal(50))]
        except ToolError as denial:
            return [small, str(denial)]

    run = await (await Workflow("w").step(settle).run()).deny(reason="No.")

    assert (run.output, paid) == (["paid 1", "The call to pay was denied. No."], [1])


async def test_an_unhandled_denial_fails_the_run_and_retry_asks_again(pay, paid):
    run = await Workflow("w").step(lambda: pay(Decimal(50))).run()

    with pytest.raises(RunFailed, match="was denied") as failed:
        await run.deny()
    run = await (await failed.value.run.retry()).approve()

    assert (run.output, paid) == ("paid 50", [50])


async def test_code_that_swallows_a_wait_cannot_finish_its_step(pay, paid):
    async def settle() -> list[str]:
        calls = (pay.acall(Decimal(n)) for n in (1, 20, 30))
        return [str(result) for result in await asyncio.gather(*calls, return_exceptions=True)]

    run = await Workflow("w").step(settle).run()
    while run.waits:
        assert run.outputs == {}
        run = await run.approve(run.waits[-1])

    assert (run.output, sorted(paid)) == (["paid 1", "paid 20", "paid 30"], [1, 20, 30])


async def test_a_failed_run_is_retried_before_its_other_branch_is_answered(fake, clerk, pay, paid):
    other = Agent("other")
    fake(clerk, call(pay, amount=10), "done"), fake(other, ValueError("down"), "ok")
    with pytest.raises(RunFailed) as failed:
        await Workflow("w").parallel(clerk, other).run("Pay")
    run = failed.value.run

    with pytest.raises(AnswerRefused, match="Retry it before you answer"):
        await run.approve()
    assert (await run.retry()).waits == run.waits

    assert ((await run.approve()).output, paid) == ({"clerk": "done", "other": "ok"}, [10])


async def test_a_predicate_that_misnames_an_argument_is_refused_and_not_always_false():
    def deploy(environment: str) -> None: ...

    with pytest.raises(ConfigError, match=r"takes 'env'.*\(environment\)"):
        tool(approval=lambda env: env == "prod")(deploy)

    gated = tool(approval=lambda args: args["environment"] == "prod")(deploy)
    flow = Workflow("release").step(gated)
    assert (await flow.run({"environment": "prod"})).status == "waiting"
    assert (await flow.run({"environment": "test"})).status == "completed"


async def test_an_argument_may_be_named_function():
    @tool(approval=lambda function: function == "drop")
    def describe(function: str) -> str:
        return function

    assert (await Workflow("docs").step(describe).run({"function": "sum"})).output == "sum"
