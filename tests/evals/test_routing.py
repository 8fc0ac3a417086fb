"""Routing evals, and what no eval may do: run a gated tool, wait, or tell the application."""

import pytest

from tenuto import Agent, Workflow, runs, tool
from tenuto.errors import ConfigError
from tenuto.evals import Routing, evaluate
from tenuto.testing import FakeModel, call


def clock() -> str:
    """Tell the time."""
    return "noon"


billing, technical, reception = Agent("billing"), Agent("technical"), Agent("reception")
support = Agent("support", tools=[billing, technical, clock])
triage = Agent("triage")
helpdesk = (
    Workflow("helpdesk")
    .step(triage)
    .route(
        lambda s: s[triage],
        {"refund": billing, "invoice": billing, "crash": technical},
        default=reception,
    )
    .step(Agent("polish"))
)


def obey(request):
    """Each word of the input is a turn: the tools to call, joined by commas."""
    turns = request.messages[0].text.split()
    taken = sum(hasattr(message, "tool_calls") for message in request.messages)
    if taken == len(turns) or turns[taken] == "answer":
        return "Done."
    names = turns[taken].split(",")
    return [call(name) if name == "clock" else call(name, task="Help.") for name in names]


def echo(request):
    return request.messages[0].text


async def statuses():
    return {run.status for run in await runs.list()}


async def test_an_orchestrator_stops_at_its_choice(fake):
    model = fake(support, obey)
    cases = [
        ("billing", "Billing"),
        ("clock technical", "technical"),
        ("technical,billing", "technical+billing"),
        ("answer", "none"),
        ("clock answer", "billing"),
    ]
    [only] = (await evaluate(support, cases, score=Routing())).models

    assert [result.predicted for result in only.results] == [
        *("billing", "technical", "billing + technical"),
        *("(direct)", "(direct)"),
    ]
    assert (only.accuracy, only.direct_rate) == (0.8, 0.4)
    assert await statuses() == {"completed", "cancelled"}
    assert (await evaluate(support, cases, score=Routing())).models == [only]
    assert len(model.requests) == 7


async def test_a_routing_eval_can_run_to_the_end(fake):
    fake(support, obey)
    specialist = fake(billing, "Paid.")
    cases = [("billing", "billing"), ("answer", "billing")]
    await evaluate(support, cases, score=Routing())
    specialist.assert_never_prompted()

    [only] = (await evaluate(support, cases, score=Routing(stop=False))).models

    assert (only.correct, len(specialist.requests)) == (1, 1)
    [by_output] = (await evaluate(support, [(text, "Done.") for text, _ in cases])).models
    assert (by_output.correct, by_output.direct_rate, len(specialist.requests)) == (2, 0.5, 1)


@pytest.mark.parametrize(
    ("expected", "predicted"),
    [
        (["refund", "refund", "default"], ["refund", "invoice", "(default)"]),
        (["billing", "crash", "reception"], ["billing", "billing", "reception"]),
    ],
)
async def test_a_route_is_named_by_its_keys_or_by_its_steps(fake, expected, predicted):
    fake(triage, echo)
    cases = zip(["refund", "invoice", "weather"], expected, strict=True)
    [only] = (await evaluate(helpdesk, cases, score=Routing())).models
    assert [result.predicted for result in only.results] == predicted
    assert only.correct == 2
    assert await statuses() == {"cancelled"}


async def test_nothing_runs_after_a_choice_that_takes_no_branch(fake):
    fake(support, obey)
    flow = (
        Workflow("flow")
        .when(lambda s: s.input == "billing", then=reception, name="risky")
        .step(support, "{{ input }}")
        .step(technical)
    )
    risky = await evaluate(flow, [("billing", "yes"), ("answer", "no")], score=Routing("risky"))
    routed = await evaluate(
        flow, [("answer", "direct"), ("technical", "technical")], score=Routing()
    )
    assert risky.models[0].correct == routed.models[0].correct == 2
    assert (risky.scoring, routed.scoring) == ("choice at risky", "choice at support")


async def test_a_definition_with_no_such_choice_is_refused():
    with pytest.raises(ConfigError, match="makes no choice"):
        await evaluate(billing, [("a", "b")], score=Routing())
    with pytest.raises(ConfigError, match="It does at: route"):
        await evaluate(helpdesk, [("a", "b")], score=Routing("rout"))


@pytest.mark.parametrize("way", ["direct", "sub-agent", "python", "queued"])
async def test_a_tool_that_needs_approval_never_runs_and_nobody_is_asked(way):
    paid, notices = [], []

    @tool(approval=lambda amount: amount > 10)
    def refund(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "Done."

    def ask(request):
        first = len(request.messages) == 1
        return call(refund, amount=int(request.messages[0].text)) if first else "Done."

    def delegate(request):
        return call("clerk", task=echo(request)) if len(request.messages) == 1 else "Done."

    model, hooks = FakeModel(ask), [notices.append]
    clerk = Agent("clerk", model=model, tools=[refund], hooks=hooks)
    flow = Workflow("flow", hooks=hooks)
    definition = {
        "direct": clerk,
        "sub-agent": Agent("boss", model=FakeModel(delegate), tools=[clerk], hooks=hooks),
        "python": flow.step(lambda state: refund(int(state.input))),
        "queued": flow.parallel(clerk, queue="slow").step(lambda state: "Done.", name="end"),
    }[way]

    for _ in range(2):
        [only] = (await evaluate(definition, [("5", "Done."), ("50", "Done.")])).models
        assert [result.outcome for result in only.results] == ["correct", "error"]
    assert "refund, which needs approval" in only.failures[0].detail
    assert (paid, notices, await statuses()) == ([5], [], {"completed", "cancelled"})
    run = await runs.load(only.failures[0].run_id)
    [wait] = [node for node in run.snapshot.tree.below() if node.kind == "wait"]
    assert (run.waits, wait.status, wait.ended_at) == ([], "withdrawn", None)


async def test_an_eval_sits_through_a_short_sleep_and_waits_for_nothing_else():
    flow = Workflow("flow")
    assert (await evaluate(flow.sleep(0.01), [("a", "a")])).models[0].correct == 1
    for waiting in flow.sleep(3600), flow.await_human("sign_off"), flow.await_event("paid"):
        [failure] = (await evaluate(waiting, [("a", "a")])).models[0].failures
        assert "an eval does not wait" in failure.detail
    assert await statuses() == {"completed", "cancelled"}
