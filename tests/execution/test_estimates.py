"""An estimate is a bound on the real bill, and never takes what it cannot see to be free."""

import functools
import random
from decimal import Decimal
from itertools import count
from types import SimpleNamespace

import pytest

from tenuto import (
    Agent,
    Budget,
    BudgetExceeded,
    Compaction,
    ConfigError,
    Middleware,
    Model,
    Price,
    Review,
    Ruling,
    RunFailed,
    Step,
    Workflow,
    tool,
)
from tenuto.execution.runnable import Runnable
from tests.support.generic import example_of
from tests.support.provider_server import MODELS, Reject, Say
from tests.support.provider_server.window import Window

pytestmark = pytest.mark.sqlite_only

HAIKU, OPUS = MODELS["anthropic"], "anthropic:claude-opus-4-8"
AMPLE = Budget(usd=1000, calls=100_000)


def agent(name="solo", **options):
    return Agent(name, **{"model": HAIKU, "max_tokens": 1000, **options})


def once(name="once", **options):
    return agent(name, max_steps=1, **options)


def lookup() -> str:
    return "found"


def text_of(tokens):
    return "word" * tokens  # The server counts four bytes as a token.


def spendthrift(width=1, pick=lambda tools: tools[0]):
    """Calls tools whenever it may, fills every reply, and is never satisfied."""

    def respond(seen):
        room = seen.max_tokens - 30
        if seen.tools and seen.tools_allowed:
            names = [pick(seen.tools) for _ in range(width)]
            task = {"task": text_of(room // width - 10)}
            calls = [(name, task if seen.schemas[name].get("properties") else {}) for name in names]
            said = Say(calls=calls)
        elif schema := seen.output_schema:
            filled = {str: text_of(room), bool: False, int: 1}
            said = Say(output={k: filled[type(v)] for k, v in example_of(schema).items()})
        else:
            said = Say(text_of(seen.max_tokens))
        said.output_tokens = seen.max_tokens
        if "cache_control" in str(seen.body):
            said.cache_write_tokens = 10**9
        return said

    return respond


async def test_the_orchestrator_makes_the_91_calls_of_its_estimate(server):
    worker = agent("worker", tools=[lookup], max_steps=3, max_tool_calls=3)
    boss = agent("boss", tools=[worker], max_steps=10, max_tool_calls=3)
    server.respond = spendthrift(width=3)

    worst = boss.estimate(input_tokens=500, result_tokens=10)
    run = await boss.run(text_of(500), budget=AMPLE)

    assert worst.calls == len(server.requests) == 91
    assert run.cost == server.bill <= worst.usd < 3 * server.bill
    assert [(node.path, node.times, node.calls) for node in worst.nodes] == [
        ("boss", 1, 91),
        ("boss/worker", 27, 81),
        ("boss/worker/lookup", 162, 0),
    ]


class RandomTree:
    RESULT_TOKENS = 1500

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count()

    def name(self):
        return f"n{next(self.numbers)}"

    def any(self, depth):
        return self.random.choice([self.agent, self.workflow] if depth else [self.agent])(depth)

    def agent(self, depth, **options):
        choose, size = self.random.choice, self.RESULT_TOKENS
        tools = [self.any(depth - 1) for _ in range(choose([0, 1, 2]) if depth else 0)]
        tools += choose([[], [tool(name="fetch")(lambda: text_of(size))]])
        return Agent(
            self.name(),
            instructions=text_of(choose([0, 100])),
            model=self.random.sample([HAIKU, OPUS, MODELS["chat"]], choose([1, 2])),
            tools=tools,
            max_steps=choose([1, 2, 3]),
            max_tool_calls=choose([1, 2]),
            max_tokens=choose([200, 1000, 4000]),
            max_reasks=0,
            **options,
        )

    def workflow(self, depth):
        flow, choose = Workflow(self.name()), self.random.choice

        def part():
            return self.any(depth - 1)

        def prompt():
            templates = ["{{ input }}" * 3, "{{ previous }}{{ outputs }}"]
            return choose([None, *templates, lambda s: [s.input, dict(s.outputs)]])

        for _ in range(choose([1, 2])):
            flow = choose(
                [
                    lambda f: f.step(part(), prompt()),
                    lambda f: f.parallel(part(), Step(part(), prompt())),
                    lambda f: f.route(lambda s: 1, {1: part(), 2: part()}, prompt()),
                    lambda f: f.when(lambda s: True, then=part()),
                    lambda f: f.map(part(), prompt(), over=lambda s: [s.input] * 2, max_items=2),
                    lambda f: f.evaluate(
                        part(), prompt(), evaluator=self.agent(0, output=Review), max_iterations=2
                    ),
                    lambda f: f.debate(
                        [self.agent(0), self.agent(0)],
                        prompt(),
                        judge=self.agent(0, output=Ruling),
                        max_rounds=2,
                        window=choose([None, 1]),
                    ),
                ]
            )(flow)
        return flow


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(6, 30))]
)
async def test_the_bill_of_a_random_tree_stays_within_its_estimate(server, seed):
    tree = RandomTree(seed)
    trees = iter(lambda: tree.any(3), None)
    root = next(each for each in trees if 4 <= each.estimate().calls <= 40)
    size = tree.random.choice([10, 20_000])
    server.respond = spendthrift(width=2, pick=tree.random.choice)

    worst = root.estimate(size, result_tokens=tree.RESULT_TOKENS)
    await root.run(text_of(size), budget=AMPLE)

    assert not worst.unseen
    assert 0 < len(server.requests) <= worst.calls
    assert 0 < server.bill <= worst.usd


@pytest.mark.parametrize(
    ("build", "calls"),
    [
        (lambda f: f.step(once("a")).step(once("b"), "{{ previous }}" * 10), 2),
        (lambda f: f.parallel(once("a"), once("b"), once("c")).step(once("d")), 4),
        (lambda f: f.map(once("a"), over=lambda s: [s.input] * 5, max_items=5).step(once("b")), 6),
        (lambda f: f.evaluate(once(), evaluator=once("b", output=Review), max_iterations=6), 12),
        (
            lambda f: f.step(once("a")).evaluate(
                once(), evaluator=once("b", output=Review), first="a"
            ),
            6,
        ),
        (
            lambda f: f.evaluate(
                once(), evaluator=once("b", output=Review), revise="{{ task }}{{ draft }}" * 10
            ),
            6,
        ),
        (lambda f: f.debate([once("a"), once()], judge=once("j", output=Ruling), max_rounds=6), 18),
        (
            lambda f: f.debate(
                [once("a"), once()], judge=once("j", output=Ruling), max_rounds=6, window=1
            ),
            18,
        ),
    ],
    ids=["template", "parallel", "map", "evaluate", "first", "revise", "debate", "window"],
)
async def test_each_kind_of_step_is_bounded_tightly(server, build, calls):
    flow, server.respond = build(Workflow("flow")), spendthrift()

    worst = flow.estimate(3000)
    await flow.run(text_of(3000))

    assert len(server.requests) == worst.calls == calls
    assert server.bill <= worst.usd < 2 * server.bill


@pytest.mark.parametrize(
    "reply", [Say("Not JSON."), Say(calls=[("invented", {})])], ids=["invalid", "invented tool"]
)
async def test_an_agent_without_tools_is_only_asked_again(server, reply):
    critic, server.respond = agent(output=Review, max_reasks=2), lambda seen: reply
    with pytest.raises(RunFailed, match="max_reasks"):
        await critic.run("Review it.")
    assert len(server.requests) == critic.estimate().calls == 3


async def test_a_cycle_is_counted_down_to_the_depth_limit(server):
    ping = agent("ping", tools=lambda: [pong], max_steps=2, max_tool_calls=1)
    pong = agent("pong", tools=[ping], max_steps=2, max_tool_calls=1)
    server.respond = spendthrift()

    await ping.run("Go.")

    assert len(server.requests) == ping.estimate().calls == 16


def test_many_agents_that_all_name_each_other_have_a_short_estimate():
    team = []
    team += [agent(f"member_{number}", tools=lambda: team) for number in range(10)]

    worst = team[0].estimate()

    assert worst.calls == sum(10 * 72**depth for depth in range(8))
    assert len(worst.nodes) < 200
    assert "$5.00 and 250 model calls would stop it first" in str(worst)


def test_a_huge_step_limit_is_priced_within_the_context_window():
    model = Model("openai:x", price=Price(input=1, output=0), context_window=10_000)
    worst = agent(model=model, tools=[lookup], max_steps=10**9, compaction=None).estimate()
    assert (worst.calls, round(worst.usd)) == (10**9, 10**7)


def small(window, name=HAIKU):
    return Model(name, context_window=window)


def long_winded(choose, skips_summary):
    """A spendthrift that also reads its history back, and may call a tool in place of a summary."""
    spend = spendthrift(width=2, pick=choose)

    def respond(seen):
        if "Summarise " in seen.messages[-1].text and not (skips_summary and seen.tools):
            return Say(text_of(seen.max_tokens), output_tokens=seen.max_tokens)
        said = spend(seen)
        said.text = text_of(seen.max_tokens - 60)  # Unlike a result, this is not cleared.
        read = {"search": "word"}
        said.calls = [(n, read if n == "read_history" else given) for n, given in said.calls]
        return said

    return respond


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(8, 80))]
)
async def test_the_bill_in_a_small_window_stays_within_its_estimate(server, seed):
    choose = random.Random(seed).choice
    window, size = choose([4000, 8000, 16_000, 60_000]), choose([500, 3000, 20_000])
    summariser = choose([None, None, small(3000, OPUS), small(50_000, OPUS)])
    root = agent(
        model=small(window, choose([HAIKU, MODELS["chat"], MODELS["gemini"]])),
        tools=[tool(name="fetch")(lambda: text_of(size))],
        compaction=Compaction(at=choose([0.3, 0.8, 1]), model=summariser),
        max_steps=choose([3, 14] if window < 60_000 else [30]),
        max_tool_calls=2,
        max_tokens=choose([300, 1000, None] if window < 60_000 else [2000]),
    )
    server.respond = long_winded(choose, skips_summary=choose([True, False]))

    worst = root.estimate(100, result_tokens=size)
    run = await root.run(text_of(100), budget=AMPLE)

    counted = {node.path: node for node in worst.nodes}.get("solo/compaction")
    made = [node for node in run.tree.children if node.kind == "compaction" and node.cost]
    assert not made or len(made) <= counted.times
    assert not made or sum(node.usage.calls for node in made) <= counted.calls
    assert not made or sum(node.cost for node in made) <= counted.usd
    assert len(server.requests) <= worst.calls
    assert 0 < server.bill <= worst.usd


async def test_an_agent_without_tools_may_summarise_a_conversation_and_read_it_back(server):
    for _ in range(6):
        await once(max_tokens=300).run(text_of(2000), conversation="long")
    talker = agent(model=small(4000), max_steps=6, max_reasks=0, max_tool_calls=2)
    server.respond, server.window = long_winded(min, skips_summary=True), Window(4000, shared=True)
    before = len(server.requests)

    worst = talker.estimate(12_200)
    run = await talker.run("And now?", conversation="long", budget=AMPLE)

    assert {call.name for call in run.tool_calls} == {"read_history"}
    assert run.tree.children[0].usage.calls > 1
    assert 6 < len(server.requests) - before <= worst.calls
    assert run.cost <= worst.usd
    assert agent(max_steps=6, max_reasks=0).estimate(12_200).calls == 1


def test_summaries_are_priced_at_their_own_model():
    def compaction(options, **given):
        worst = agent(model=small(8000), tools=[lookup], compaction=options).estimate(**given)
        return [node.usd for node in worst.nodes if node.kind == "compaction"]

    dear = Compaction(model=small(8000, OPUS))
    assert compaction(dear) > compaction(Compaction()) > compaction(None) == []
    assert compaction(dear, model=small(8000)) == compaction(Compaction())


def test_without_max_steps_only_the_budget_is_a_limit():
    def worst(budget=None, **options):
        return agent(max_steps=None, **{"tools": [lookup], **options}).estimate(budget=budget)

    default, funded = worst(), worst(50)
    assert (default.calls, default.usd, default.has_call_limit) == (250, 5, True)
    assert default.unseen == ("'solo' has no max_steps, and may take any number of steps.",)
    assert (funded.usd, funded.has_call_limit, funded.fits) == (50, False, False)
    assert "any number of model calls and $50.00" in str(funded)
    assert worst(Budget(50, calls=400)).calls == 400
    assert worst(model=Model("openai:x", price=Price(input=0, output=0))).usd == 0
    assert (worst(tools=[]).calls, worst(tools=[]).unseen) == (3, ())


def test_under_a_dollar_figure_the_default_limit_counts_only_free_calls():
    def worst(model, budget):
        return Workflow("flow").map(once(model=model), max_items=300).estimate(budget=budget)

    assert "250 free model calls covers that" in str(worst(HAIKU, 50))
    assert not worst(HAIKU, None).fits
    assert not worst(HAIKU, Budget(50, calls=250)).fits
    assert not worst(Model("openai:x", price=Price(input=0, output=0)), 50).fits


def test_an_output_limit_is_priced_no_lower_than_the_model_needs():
    thinker = Model(
        HAIKU, options={"anthropic_thinking": {"type": "enabled", "budget_tokens": 2000}}
    )
    assert thinker.least_output > 100
    lowest = once(model=thinker, max_tokens=thinker.least_output).estimate().usd
    assert once(model=thinker, max_tokens=100).estimate().usd == lowest


async def test_a_budget_that_fits_with_its_reserves_makes_no_agent_answer_early(server):
    worker = agent("worker", tools=[lookup], max_steps=2, max_tool_calls=2)
    boss = agent("boss", tools=[worker], max_steps=3, max_tool_calls=2)
    server.respond = spendthrift(width=2)

    def worst(usd):
        return boss.estimate(500, result_tokens=10, budget=Budget(usd, when_spent="answer"))

    usd, reserved = worst(1).usd, worst(1).reserved
    run = await boss.run(text_of(500), budget=Budget(usd + reserved, when_spent="answer"))

    assert worst(usd + reserved).fits
    assert "budget" not in run.limits_reached.values()
    assert "would have it answer early" in str(worst(usd))
    assert boss.estimate().reserved == 0


def test_rounds_past_those_that_are_priced_are_left_to_the_budget():
    flow = Workflow("flow").evaluate(once(output=Review), max_iterations=10**9)
    assert flow.estimate().unseen == ("Only the first 100 rounds of 'evaluate' are priced.",)


def test_the_dearest_model_and_the_dearest_branch_count():
    cheap, dear = once("cheap"), once("dear", model=OPUS)
    route = Workflow("flow").route(lambda s: s.input, {1: cheap}, default=dear)
    when = Workflow("flow").when(lambda s: True, cheap, dear)

    figures = [each.estimate() for each in (once(model=[HAIKU, OPUS]), route, when)]

    assert {(each.calls, each.usd) for each in figures} == {(1, dear.estimate().usd)}
    assert cheap.estimate(model=OPUS).usd == dear.estimate().usd > cheap.estimate().usd > 0


async def test_retries_are_counted_on_request(server):
    flaky = once(model=[HAIKU, Model(MODELS["chat"], retries=1)])
    server.respond = lambda seen: Say("Half", cut=True) if seen.format == "chat" else Reject(500)
    with pytest.raises(RunFailed) as failed:
        await flaky.run(text_of(100))

    worst = flaky.estimate(100, retries=True)

    assert (flaky.estimate().calls, worst.calls, len(server.requests)) == (1, 5, 5)
    assert 0 < failed.value.run.cost <= worst.usd


async def test_the_largest_hold_lets_a_call_through_and_half_of_it_does_not(server):
    solo = once(model=MODELS["chat"])
    hold = solo.estimate(5000).largest_hold
    with pytest.raises(BudgetExceeded):
        await solo.run(text_of(5000), budget=hold / 2)
    assert (await solo.run(text_of(5000), budget=hold)).output == "Hello."


def test_own_budgets_are_ceilings_and_shared_ones_are_not():
    def worst(budget, step_budget=None):
        worker = agent(tools=[lookup], budget=budget)
        flow = Workflow("flow").map(Step(worker, budget=step_budget), max_items=4).estimate()
        return flow.calls, flow.usd

    calls, usd = worst(None)
    assert worst(0.01) == worst(None, 0.01) == (calls, Decimal("0.04"))
    assert worst(Budget(0.01, name="team")) == (calls, usd)
    assert worst(Budget(calls=1))[0] == 4
    assert worst(Budget(calls=1))[1] < usd


async def test_a_larger_run_budget_does_not_lift_that_of_the_definition(server):
    capped, server.respond = agent(tools=[lookup], budget=Budget(calls=2)), spendthrift()
    with pytest.raises(RunFailed):
        await capped.run("Go.", budget=AMPLE)
    assert len(server.requests) == capped.estimate(budget=AMPLE).calls == 2


def test_a_function_step_is_bounded_only_by_a_budget():
    def worst(step_budget, **options):
        found = Workflow("flow").step(lookup, budget=step_budget).estimate(**options)
        return found.calls, found.usd, bool(found.unseen)

    assert worst(None) == (250, 5, True)
    assert worst(None, budget=Budget(40, calls=7)) == (7, 40, True)
    assert worst(2) == (250, 2, True)
    assert worst(Budget(calls=3)) == (3, 5, True)
    assert worst(Budget(2, calls=3)) == (3, 2, False)
    assert worst(Budget(calls=0)) == (0, 0, False)
    nested = Workflow("flow", budget=Budget(calls=9)).step(lookup, budget=Budget(2, calls=3))
    assert nested.estimate().usd == 2


helper = once("helper")
TEAM = {"helper": helper}
office = SimpleNamespace(helper=helper)


def directly() -> str:
    return helper.run_sync("Hi").output


def through_a_function() -> list[str]:
    return [directly() for _ in range(2)]


def from_a_dict(name: str) -> str:
    return TEAM[name].run_sync("Hi").output


def from_an_object() -> str:
    return office.helper.run_sync("Hi").output


def built_inside() -> str:
    return Agent("new").run_sync("Hi").output


def passed_in(worker: Agent) -> str:
    return worker.run_sync("Hi").output


def in_a_closure(worker):
    def ask() -> str:
        return worker.run_sync("Hi").output

    return ask


class Desk:
    def __init__(self):
        self.worker = helper

    def ask(self) -> str:
        return self._consult()

    def __call__(self) -> str:
        return self.ask()

    def _consult(self):
        return self.worker.run_sync("Hi").output


@pytest.mark.parametrize(
    "function",
    [
        directly,
        through_a_function,
        from_a_dict,
        from_an_object,
        built_inside,
        functools.partial(passed_in, helper),
        functools.cache(directly),
        in_a_closure(helper),
        in_a_closure(tool(directly)),
        Desk().ask,
        Desk(),
    ],
)
def test_a_tool_that_refers_to_an_agent_is_bounded_only_by_the_budget(function):
    worst = agent(tools=[function], max_steps=2).estimate()
    assert (worst.calls, worst.usd) == (250, 5)
    assert "refers to" in worst.unseen[0]
    assert f"Bounded only by the run's budget:\n- {worst.unseen[0]}" in str(worst)


def test_other_code_that_may_spend_is_never_free():
    class Twice(Middleware):
        async def model(self, ctx, request, proceed):
            await proceed(request)
            return await proceed(request)

    class Guard(Middleware):
        async def run(self, ctx, prompt, proceed):
            await helper.run(prompt.text)
            return await proceed(prompt)

    class Custom(Runnable):
        kind = name = "custom"

        async def execute(self, scope, input):
            return None

    for definition in (
        once(middleware=[Twice()]),
        once(middleware=[Guard()]),
        once(instructions=lambda ctx: directly()),
        Workflow("flow").step(Custom()),
        Workflow("flow").when(lambda s: directly(), then=once()),
    ):
        worst = definition.estimate()
        assert (worst.calls, worst.usd, len(worst.unseen)) == (250, 5, 1)


def test_it_prices_the_real_model_without_a_key_or_database(fake, monkeypatch, tmp_path):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    solo = once()
    fake(solo, "Scripted.")

    # 1,000 tokens out at $5, and 2,000 in with 160 of framing at the cache write rate of $1.25.
    assert solo.estimate(2000).usd == Decimal("0.0077")
    assert list(tmp_path.iterdir()) == []


def test_bad_input_is_named():
    with pytest.raises(ConfigError, match="input_tokens must be a whole number"):
        once().estimate("Refund order 4471?")
    with pytest.raises(ConfigError, match="No price is known for openai:my-finetune"):
        once(model="openai:my-finetune").estimate()
