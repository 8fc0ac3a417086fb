import re

import pytest

from tenuto import Agent, Compaction, Delegate, Model, Price, Workflow, configure, tool
from tenuto.inspection import check

pytestmark = pytest.mark.sqlite_only

HAIKU = "anthropic:claude-haiku-4-5"


def agent(name, **options):
    usual = {"model": HAIKU, "instructions": f"Be {name}.", "description": "Answers tax questions."}
    return Agent(name, **usual | options)


def tools(count):
    return [tool(name=f"tool_{number}")(lambda: "") for number in range(count)]


def codes(*definitions):
    return [finding.code for finding in check(*definitions)]


def test_the_sixteenth_tool_is_one_too_many_at_any_depth():
    assert codes(agent("busy", tools=tools(15))) == []
    [finding] = check(Workflow("flow").map(agent("boss", tools=[agent("busy", tools=tools(16))])))
    assert (finding.code, finding.agent) == ("too-many-tools", "busy")
    assert re.search(r"16 tools.* up to 2,\d{3} tokens", finding.message)


@pytest.mark.parametrize("description", ["", "  ", "TODO", "The refunds specialist agent."])
def test_a_sub_agent_needs_a_description_that_says_more_than_its_name(description):
    child = agent("refunds_specialist", description=description)
    assert codes(child) == []
    assert codes(agent("boss", tools=[child])) == ["no-description"]
    for useful in "Pays customers back.", "判断订单能否退款":
        assert codes(agent("boss", tools=[Delegate(child, description=useful)])) == []


@pytest.mark.parametrize(
    ("difference", "found"),
    [
        ({}, ["same-as-parent"]),
        ({"model": Model(HAIKU), "instructions": " Help.\n"}, ["same-as-parent"]),
        ({"model": "openai:gpt-5.5"}, []),
        ({"tools": tools(2)}, []),
        ({"instructions": "Do taxes."}, []),
    ],
)
def test_a_sub_agent_must_differ_from_its_parent(difference, found):
    child = agent("child", **{"instructions": "Help.", "tools": tools(1)} | difference)
    assert codes(agent("boss", instructions="Help.", tools=[*tools(1), child])) == found


def test_each_cycle_is_reported_once_with_its_route():
    first = agent("first", tools=lambda: [flow])
    second = agent("second", tools=[first])
    flow = Workflow("flow", description="Asks for another opinion.").parallel(second)
    selfish = agent("selfish", tools=lambda: [selfish])

    routes = [re.search(r": (.*?)\.", f.message)[1] for f in check(first, second, selfish)]

    assert routes == ["first -> flow -> second -> first", "selfish -> selfish"]


def test_a_shared_sub_agent_is_no_cycle():
    shared = agent("shared")
    assert codes(agent("boss", tools=[agent("middle", tools=[shared]), shared])) == []


def test_every_model_needs_a_price(monkeypatch):
    priced = Model("openai:my-finetune", price=Price(input=1, output=2))
    assert codes(agent("a", model=[priced, "ollama:qwen3"])) == []
    [finding] = check(agent("a", model=[HAIKU, "openai:my-finetune"]))
    assert finding.code == "unpriced-model"
    assert "price=Price(" in finding.message

    monkeypatch.delenv("TENUTO_MODEL", raising=False)
    configure()
    assert codes(Agent("bare")) == ["no-model"]
    assert check(Agent("bare"), model=HAIKU) == []


def test_the_model_of_summaries_needs_a_price():
    haiku, compaction = "anthropic:claude-haiku-4-5", Compaction(model="openai:my-finetune")
    coder = Agent("coder", model=haiku, max_steps=None, compaction=compaction)
    assert [finding.code for finding in check(coder)] == ["unpriced-model"]
    assert check(coder, model=haiku) == []
