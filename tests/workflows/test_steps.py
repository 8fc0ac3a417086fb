"""`step`, `route`, `when`, functions and the state."""

import enum
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel

from tenuto import Agent, ConfigError, Context, InputError, RunFailed, Step, Workflow, tool
from tenuto.testing import assert_steps, call


class Category(enum.Enum):
    BILLING = "billing"
    OTHER = "other"


class Ticket(BaseModel):
    category: Category
    tags: list[str] = []


classify = Agent("classify", output=Ticket)
billing, general = Agent("billing"), Agent("general")


async def test_each_step_gets_the_previous_output_and_the_last_gives_the_answer(fake):
    first, second = fake(billing, "one"), fake(general, "two")

    run = await Workflow("chain").step(billing).step(general).run("zero")

    assert (first.prompts, second.prompts) == (["zero"], ["one"])
    assert (run.output, run.outputs) == ("two", {"billing": "one", "general": "two"})


def test_a_script_can_run_and_answer_without_async():
    flow = Workflow("w").step(lambda: 2).await_human("ok").step(lambda s: (s["function"], s["ok"]))

    assert flow.load_sync(flow.run_sync().id).resume_sync("yes").output == (2, "yes")


async def test_the_builder_leaves_the_shorter_workflow_as_it_is():
    short = Workflow("w").step(lambda: 1)
    longer = short.step(lambda: 2)

    assert [(await flow.run()).output for flow in (short, longer)] == [1, 2]


async def test_a_function_gets_what_its_parameters_ask_for(fake):
    def typed(ticket: Ticket) -> Decimal:
        return Decimal("1.10") if ticket.category is Category.BILLING else Decimal(0)

    def anything(value: Any, state, ctx: Context) -> list[Any]:
        return [repr(value), state.input, ctx.deps, state.idempotency_key == ctx.idempotency_key]

    def unresolved(value: "NotImported") -> str:  # noqa: F821
        return value[1]

    fake(classify, Ticket(category="billing"))
    flow = Workflow("w").step(classify).step(typed).step(anything).step(unresolved)
    run = await flow.run("hi", deps="shop")

    assert run.outputs["anything"] == ["Decimal('1.10')", "hi", "shop", True]
    assert run.output == "hi"


async def test_a_prompt_function_may_return_a_generator():
    def total(numbers: list[int]) -> int:
        return sum(numbers)

    assert (await Workflow("w").step(total, lambda s: (n for n in s.input)).run([1, 2])).output == 3


async def test_no_step_can_change_what_another_sees(fake):
    def vandal(state):
        state.input["list"].append(2)
        state[classify].tags.append("changed")
        state.previous.tags.append("changed")
        with pytest.raises(TypeError):
            state.outputs["classify"] = None
        with pytest.raises(AttributeError):
            state.input = None

    fake(classify, Ticket(category="other"))
    flow = Workflow("w").step(classify).step(vandal).step(lambda s: [s.input, s[classify].tags])

    assert (await flow.run({"list": [1]})).output == [{"list": [1]}, []]


async def test_a_workflow_is_a_step_a_branch_and_a_tool(fake):
    shout = Workflow("shout", description="Shouts.").step(lambda s: s.input.upper())
    boss = Agent("boss", tools=[shout])
    model = fake(boss, call(shout, task="tool"), "done")
    flow = Workflow("w").step(shout).parallel(Step(shout, "{{ previous }} b", name="b"), boss)

    assert (await flow.run("step")).output == {"b": "STEP B", "boss": "done"}
    assert model.tool_results[0].content == "TOOL"


async def test_a_tool_is_a_step():
    @tool
    def add(a: int, b: int) -> int:
        return a + b

    assert (await Workflow("w").step(add, lambda s: {"a": s.input, "b": 2}).run(1)).output == 3


async def test_retry_repeats_only_the_failed_step_with_the_same_idempotency_key(fake):
    keys = []

    def flaky(state) -> str:
        keys.append(state.idempotency_key)
        if len(keys) == 1:
            raise ValueError("down")
        return state.previous

    fake(billing, "once")
    with pytest.raises(RunFailed, match="at 'flaky': ValueError: down") as failed:
        await Workflow("w").step(billing).step(flaky).run("hi")

    assert (await failed.value.run.retry()).output == "once"
    assert keys == [keys[0]] * 2


async def test_a_prompt_that_cannot_be_built_fails_its_own_step_and_can_be_mended(fake):
    model = fake(billing, "ok")
    with pytest.raises(RunFailed, match="at 'billing': KeyError"):
        await Workflow("w").step(billing, lambda s: s.input["typo"]).run({"text": "hi"}, id="r")

    mended = Workflow("w").step(billing, lambda s: s.input["text"])
    assert (await (await mended.load("r")).retry()).output == "ok"
    assert model.prompts == ["hi"]


async def test_an_output_that_is_not_of_its_declared_type_fails_the_step():
    def count() -> int:
        return "many"

    with pytest.raises(RunFailed, match="'count' is not of its declared type"):
        await Workflow("w").step(count).run()


@pytest.mark.parametrize(("category", "taken"), [("billing", "billing"), ("other", "general")])
async def test_a_route_gives_the_input_to_one_branch_and_records_why(fake, category, taken):
    fake(classify, Ticket(category=category))
    model = fake(taken, "answer")
    flow = (
        Workflow("w")
        .step(classify)
        .route(lambda s: s[classify].category, {Category.BILLING: billing}, default=general)
    )

    run = await flow.run("My bill")

    assert (run.output, model.prompts, run.decisions) == (
        "answer",
        ["My bill"],
        {"route": category},
    )


async def test_a_key_without_a_branch_fails_and_retry_decides_again():
    keys = iter(["c", "b"])
    flow = Workflow("w").route(lambda s: next(keys), {"a": lambda: 1, "b": lambda: 2})

    with pytest.raises(RunFailed, match=r"no branch for 'c'\. It has: a, b") as failed:
        await flow.run()

    assert (await failed.value.run.retry()).output == 2


async def test_a_decision_is_made_once():
    answers = iter([True, False])
    ask = Workflow("ask").await_human("ok")
    flow = Workflow("w").when(lambda s: next(answers), then=ask, otherwise=lambda: "no")

    run = await (await flow.run()).resume("yes")

    assert (run.output, run.decisions) == ("yes", {"when": True})


@pytest.mark.parametrize(("text", "expected"), [("too long", "short"), ("ok", "ok")])
async def test_the_paths_of_a_when_converge(fake, text, expected):
    fake(billing, "short")
    model = fake(general, "sent")
    flow = (
        Workflow("w")
        .step(lambda s: s.input)
        .when(lambda s: len(s.previous) > 2, then=billing, name="fitted")
        .step(general, "{{ previous }} {{ outputs.fitted }}")
    )

    run = await flow.run(text)

    assert (model.prompts, run.outputs["fitted"]) == ([f"{expected} {expected}"], expected)
    assert_steps(run, "fitted", "general", skipped=["billing"] if text == "ok" else [])


async def test_progress_names_the_step_its_label_and_its_position():
    flow = Workflow("w").step(lambda: 1).await_human("ok", label="With legal").step(lambda: 2)

    at = (await flow.run()).progress

    assert (at.step, at.label, at.position, at.total) == ("ok", "With legal", 2, 3)


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda w: w.step(billing).step(billing), "Two steps in 'w' are named 'billing'"),
        (lambda w: w.step(billing).parallel(billing, general), "named 'billing'"),
        (lambda w: w.parallel(billing, billing), "named 'billing'"),
        (lambda w: w.parallel(), "at least one branch"),
        (lambda w: w.parallel(billing, concurrency=0), "concurrency must be"),
        (lambda w: w.step("billing"), "runs an agent, a workflow or a function"),
        (lambda w: w.step(billing, 5), "A prompt is a template"),
        (lambda w: w.step(billing, name="a/b"), "cannot be named"),
        (lambda w: w.step(lambda a, b: 1), "one input"),
        (lambda w: w.route("category", {"a": billing}), "needs a function"),
        (lambda w: w.route(len, [billing]), "are a dict"),
        (lambda w: w.when(True, billing), "must be a function"),
        (lambda w: w.map(billing, over="items"), "over= of 'billing' must be a function"),
        (lambda w: w.evaluate(billing), "cannot tell when a draft is good enough"),
        (lambda w: w.evaluate(billing, until=8), "until= of 'evaluate' must be a function"),
        (lambda w: w.evaluate(until=bool, first="later"), "needs a generator, or a first="),
        (lambda w: w.debate([billing], judge=general), "at least two speakers"),
        (lambda w: w.debate(billing, judge=general), "are a list"),
        (lambda w: w.debate([billing, general], judge=classify), "cannot tell when it is settled"),
        (lambda w: w.await_human("ok", default=True), "give it a timeout"),
        (lambda w: w.await_human("ok", schema=int, timeout=1, default="x"), "does not fit"),
        (lambda w: w.await_human("ok", schema=Agent), "a type that Pydantic reads"),
        (lambda w: w.await_human("ok", timeout=float("nan")), "timeout must be"),
        (lambda w: w.sleep(-1), "0 or more"),
    ],
)
def test_a_mistake_shows_at_definition(build, message):
    with pytest.raises(ConfigError, match=message):
        build(Workflow("w"))


async def test_an_empty_workflow_and_a_wrong_input_are_refused_before_anything_runs():
    with pytest.raises(ConfigError, match="has no steps"):
        await Workflow("w").run()
    with pytest.raises(InputError, match="does not fit 'w': category"):
        await Workflow("w", input=Ticket).step(billing).run({"category": "none"})
