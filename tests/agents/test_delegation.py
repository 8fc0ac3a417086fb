import pytest
from pydantic import BaseModel

from tenuto import Agent, Budget, BudgetExceeded, Citation, Context, Delegate, RunFailed, Workflow
from tenuto.testing import call, fail, say
from tests.support.ledger import CENT_A_TOKEN, costing
from tests.support.provider_server import MODELS, Say


def ping() -> str:
    return "pong"


async def test_a_child_gets_only_its_task_and_the_run_includes_its_work(fake):
    child = Agent("child", instructions="Dig.", tools=[ping], max_tokens=50)
    parent = Agent("parent", instructions="Lead.", tools=[child])
    source = Citation("https://example.com/a")
    digging = fake(child, say("Found.", reasoning="Hmm.", citations=[source]))
    leading = fake(parent, say("Asking.", call(child, task="Find it.")), "Here.")
    run = await parent.run("A private history.")

    [request] = digging.requests
    assert [message.text for message in request.messages] == ["Find it."]
    assert (request.instructions, request.max_tokens, request.tools[0].name) == ("Dig.", 50, "ping")
    assert "clear, self-contained task" in leading.requests[0].tools[0].description
    assert (run.output, run.text) == ("Here.", "Asking.\n\nFound.\n\nHere.")
    assert (run.reasoning, run.citations, run.usage.calls) == ("Hmm.", [source], 3)


async def test_a_child_keeps_its_own_model_and_its_cost_is_the_parents(server):
    server.respond = lambda seen: (
        Say(calls=[("child", {"task": "Dig."})]) if seen.tools and seen.turn == 1 else "Done."
    )
    child = Agent("child", model=MODELS["chat"])
    run = await Agent("parent", model=MODELS["anthropic"], tools=[child]).run("Go")
    assert [seen.format for seen in server.requests] == ["anthropic", "chat", "anthropic"]
    assert run.cost == run.tree.cost == server.bill


class Order(BaseModel):
    id: int


async def test_a_typed_input_replaces_the_task(fake):
    child = Agent("child", description="Checks an order.", input=Order, output=Order)
    checking = fake(child, Order(id=8))
    leading = fake("parent", call("check", id="x"), call("check", id=7), "Done.")
    await Agent("parent", tools=[Delegate(child, name="check")]).run("Go")
    [spec] = leading.requests[0].tools
    assert (spec.description, list(spec.parameters["properties"])) == ("Checks an order.", ["id"])
    assert checking.prompts == ['{"id": 7}']
    bad, good = leading.tool_results
    assert (bad.is_error, good.content) == (True, {"id": 8})


async def test_deps_reach_a_childs_tools(fake):
    def who(ctx: Context[str]) -> str:
        return ctx.deps

    child = Agent("child", tools=[who])
    digging = fake(child, call(who), "Done.")
    fake("parent", call(child, task="Go"), "Done.")
    await Agent("parent", tools=[child]).run("Go", deps="Ana")
    assert digging.tool_results[0].content == "Ana"


def each_other(fake, reply):
    first = Agent("first", tools=lambda: [second])
    second = Agent("second", tools=[first])
    for agent in first, second:
        fake(agent, lambda request: reply(request, call(request.tools[0].name, task="You do it.")))
    return first


async def test_delegation_stops_at_depth_eight(fake):
    first = each_other(fake, lambda request, on: on if len(request.messages) == 1 else "Done.")
    run = await first.run("Go")
    assert run.usage.calls == 16
    assert "depth 8" in run.tool_results[-1].result


async def test_agents_that_never_stop_are_ended_by_the_default_limit(fake):
    first = each_other(fake, lambda request, on: on if request.allow_tools else "Done.")
    with pytest.raises(BudgetExceeded, match="250 model calls") as failed:
        await first.run("Go")
    assert failed.value.run.usage.calls == 250


async def test_a_limit_on_calls_covers_the_whole_tree(fake):
    child = Agent("child")
    children = fake(child, lambda request: "Done.")
    fake("parent", [call(child, task=f"Part {n}") for n in range(8)], "Done.")
    with pytest.raises(BudgetExceeded) as failed:
        await Agent("parent", tools=[child]).run("Go", budget=Budget(calls=5))
    assert len(children.requests) == 4

    run = await failed.value.run.retry(budget=Budget(calls=10))
    assert sorted(children.prompts) == [f"Part {n}" for n in range(8)]
    assert run.usage.calls == 10


@pytest.mark.parametrize(
    ("limit", "told"), [({"max_steps": 2}, "max_steps=2"), ({"budget": 0.02}, "$0.00 of $0.02")]
)
async def test_a_child_at_its_own_limit_tells_the_parent_and_starts_afresh(fake, limit, told):
    child = Agent("child", tools=[ping], max_tokens=1, **limit)
    digging = fake(child, lambda request: costing(1, call(ping)), price=CENT_A_TOKEN)
    leading = fake("parent", call(child, task="One"), call(child, task="Two"), "I gave up.")
    assert (await Agent("parent", tools=[child]).run("Go")).output == "I gave up."
    assert [r.is_error and told in r.content for r in leading.tool_results] == [True, True]
    assert len(digging.requests) == 4


async def test_retry_repeats_only_the_child_that_failed(fake):
    good, bad = Agent("good"), Agent("bad")
    fake(good, "Fine.")
    fake(bad, fail("No quota.", retryable=False), "Fine now.")
    fake("parent", [call(good, task="Go"), call(bad, task="Go")], "Done.")
    with pytest.raises(RunFailed, match=r"turn:1/tool:1/bad.*No quota") as failed:
        await Agent("parent", tools=[good, bad]).run("Go")
    run = await failed.value.run.retry()
    assert [use.result for use in run.tool_results] == ["Fine.", "Fine now."]


async def test_a_parent_reads_only_the_drafts_of_evaluations_at_any_depth(fake):
    def write(topic: str) -> str:
        return f"On {topic}."

    polish = Workflow("polish").evaluate(write, "{{ input }}", until=bool)
    essays = Workflow("essays").map(polish, over=lambda state: state.input.split())
    editor = Agent("editor", tools=[essays])
    model = fake(editor, call(essays, task="tides moons"), "Done.")
    await editor.run("Write.")

    assert model.tool_results[0].content == ["On tides.", "On moons."]
