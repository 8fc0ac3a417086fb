"""Tools that stay out of the request until the model searches for them."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tenuto import Agent, ConfigError, Deferred, DefinitionChanged, Middleware, Workflow, tool
from tenuto.inspection import check
from tenuto.mcp import MCPServer
from tenuto.testing import FakeModel, call
from tests.support.provider_server import MODELS, Say

THINGS = [
    *("contact", "company", "deal", "invoice", "ticket", "note", "task", "meeting", "product"),
    *("quote", "campaign", "address", "category", "subscription", "payment", "refund"),
    *("warehouse", "shipment", "coupon", "survey"),
]
ACTIONS = "create", "get", "list", "update", "delete", "archive", "merge", "export", "assign", "tag"


def crm_tool(action, thing):
    def function(record_id: int = 0, fields: list[str] | None = None, reason: str = "") -> str:
        return f"{action} {thing}: done"

    function.__doc__ = f"{action.title()} a {thing} in the CRM, and return what has changed."
    return tool(name=f"{action}_{thing}")(function)


CRM = [crm_tool(action, thing) for thing in THINGS for action in ACTIONS]


def today() -> str:
    """The date."""
    return "Monday"


@tool(approval=True)
def sendSMSMessage(phoneNumber: str) -> str:
    """Text somebody."""
    return "Sent."


def search(query):
    return call("search_tools", query=query)


def names(request):
    return [spec.name for spec in request.tools]


@pytest.mark.parametrize("provider", MODELS)
async def test_a_request_carries_under_a_tenth_of_200_tools(server, provider):
    def respond(seen):
        if seen.prompt == "Hi" or seen.turn > 2 * 6:
            return "Done."
        thing = THINGS[(seen.turn - 1) // 2]
        if seen.turn % 2:
            return Say(calls=[("search_tools", {"query": f"update {thing}s"})])
        return Say(calls=[(f"update_{thing}", {})])

    server.respond = respond
    whole = await Agent("whole", model=MODELS[provider], tools=CRM).run("Hi")
    agent = Agent("a", model=MODELS[provider], tools=[Deferred(CRM)], max_steps=13)
    run = await agent.run("Update them.")

    assert [use.result for use in run.tool_results][1::2] == [
        f"update {thing}: done" for thing in THINGS[:6]
    ]
    all_of_them, *sizes = (len(json.dumps(seen.body["tools"])) for seen in server.requests)
    assert max(sizes) < all_of_them / 10
    assert run.tree.children[0].usage.input_tokens < whole.usage.input_tokens / 20
    assert whole.cost + run.cost == server.bill


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("merge two companies", "merge_company"),
        ("list addresses", "list_address"),
        ("Deleting the categories", "delete_category"),
        ("archived quotes", "archive_quote"),
        ("tagging surveys", "tag_survey"),
        ("exportInvoices", "export_invoice"),
        ("send an sms", "sendSMSMessage"),
        ("phone_number", "sendSMSMessage"),
        ("assign subscr", "assign_subscription"),
        ("create warehuose", "create_warehouse"),
        ("I need get_note now", "get_note"),
        ("天气", "weather"),
    ],
)
async def test_the_best_match_comes_first(query, best):
    weather = tool(name="weather", description="查询今天的天气")(today)
    model = FakeModel(search(query), "Done.")
    await Agent("a", model=model, tools=[Deferred([*CRM, sendSMSMessage, weather])]).run("Go")
    assert names(model.requests[1])[:2] == ["search_tools", best]
    assert len(model.requests[1].tools) <= 6


@pytest.mark.parametrize("query", ["xylophone", "", "the"])
async def test_a_miss_says_what_there_is(query):
    model = FakeModel(search(query), "Done.")
    tools = [Deferred(CRM), Deferred(sendSMSMessage, description="Text messages.")]
    await Agent("a", model=model, tools=tools).run("Go")
    [result], [spec] = model.tool_results, model.requests[1].tools
    assert "No tool matches" in result.content
    for text in result.content, spec.description:
        assert "Text messages, " in text
        assert "shipment" in text
        assert len(text) < 600


async def test_tools_are_appended_and_the_least_recently_used_make_room():
    asked = [each.name for each in CRM[:17]]
    model = FakeModel(
        search(", ".join(asked[:2])),
        search(" ".join(asked[:15])),
        [call(asked[0]), search(asked[3])],
        search(" ".join(asked[15:])),
        "Done.",
    )
    await Agent("a", model=model, tools=[Deferred(CRM), today]).run("Go")
    assert [names(request)[2:] for request in model.requests] == [
        [],
        asked[:2],
        asked[:15],
        asked[:15],
        [asked[0], *asked[3:]],
    ]
    assert names(model.requests[0]) == ["today", "search_tools"]


@pytest.mark.both_databases
async def test_an_unloaded_tool_is_loaded_and_not_run_and_still_needs_approval():
    text = call(sendSMSMessage, phoneNumber="1")
    model = FakeModel(search("get_deal"), [text, call("invented")], text, "Done.")
    agent = Agent("a", model=model, tools=[Deferred([*CRM, sendSMSMessage])])
    run = await agent.run("Go")
    assert [wait.path for wait in run.waits] == ["turn:3/tool:0/approval"]
    _, unloaded, invented = model.tool_results
    assert unloaded.is_error
    assert "call it again" in unloaded.content
    assert invented.content.endswith("Your tools: search_tools, get_deal.")

    run = await (await agent.load(run.id)).approve()
    assert run.tool_results[-1].result == "Sent."
    assert model.requests[3].tools == model.requests[2].tools


async def test_middleware_still_decides_what_may_run():
    class NoDeleting(Middleware):
        async def model(self, ctx, request, proceed):
            tools = tuple(each for each in request.tools if "delete" not in each.name)
            return await proceed(replace(request, tools=tools))

    model = FakeModel(call("delete_deal"), call("delete_deal"), "Done.")
    run = await Agent("a", model=model, tools=[Deferred(CRM)], middleware=[NoDeleting()]).run("Go")
    assert [use.is_error for use in run.tool_results] == [True, True]
    assert "no such tool" in run.tool_results[1].result


async def test_the_loaded_tools_outlast_a_summary_and_carry_across_a_conversation():
    def read() -> str:
        return "word " * 600

    steps = iter([search("get_deal"), *[call(read)] * 60, "First.", call("get_deal"), "Second."])
    model = FakeModel(lambda r: "Summary." if r.is_summary else next(steps), context_window=2500)
    agent = Agent("a", model=model, tools=[read, Deferred(CRM)], max_steps=None)
    await agent.run("Go", conversation="c")
    assert any(request.is_summary for request in model.requests)
    assert names(model.requests[-1]) == ["read", "search_tools", "get_deal", "read_history"]
    run = await agent.run("Again", conversation="c")
    assert run.tool_results[0].result == "get deal: done"


async def test_a_deploy_may_defer_a_tool_that_waits_and_may_not_remove_one():
    model = FakeModel(call(sendSMSMessage, phoneNumber="1"), "Done.")
    run = await Agent("a", model=model, tools=[sendSMSMessage]).run("Go")
    with pytest.raises(DefinitionChanged, match="missing"):
        await (await Agent("a", model=model, tools=[Deferred(CRM)]).load(run.id)).approve()
    deferring = Agent("a", model=model, tools=[Deferred(sendSMSMessage)])
    assert (await (await deferring.load(run.id)).approve()).tool_results[0].result == "Sent."


async def test_agents_workflows_and_servers_can_be_deferred(fake, tmp_path):
    poet = Agent("poet", description="Writes poems.")
    shout = Workflow("shout", description="Makes text louder.").step(lambda text: "HI", name="up")
    script = Path(__file__).parents[1] / "mcp" / "notes_server.py"
    env = {"NOTES_LOG": str(tmp_path / "log")}
    notes = MCPServer("notes", command=[sys.executable, str(script)], env=env)
    agent = Agent("a", tools=[Deferred([poet, shout, notes])])
    fake(poet, "Roses.")
    found = [search("a poem"), search("louder"), search("notes")]
    model = fake(agent, found, [call(poet, task="Go"), call(shout, task="hi")], "Done.")
    run = await agent.run("Go")
    assert [use.result for use in run.tool_results[3:]] == ["Roses.", "HI"]
    first, second, _ = map(names, model.requests)
    assert first == ["search_tools"]
    assert second[1:3] == ["poet", "shout"]
    assert second[3].startswith("notes_")


async def test_the_users_own_tools_keep_their_names():
    own = [tool(name=name)(today) for name in ("search_tools", "read_history")]
    model = FakeModel(call("search_tools_2", query="read_history"), call("read_history"), "Done.")
    run = await Agent("a", model=model, tools=[Deferred(own)]).run("Go")
    assert run.tool_results[1].result == "Monday"


async def test_an_estimate_bounds_the_cost_and_every_hold(server):
    def respond(seen):
        query = " ".join(each.name for each in CRM[15 * seen.turn :][:25])
        calls = [("search_tools", {"query": query})]
        return Say(calls=calls, output_tokens=400) if seen.tools_allowed else "Done."

    server.respond = respond
    options = {"model": MODELS["anthropic"], "max_steps": 4, "max_tokens": 400, "max_tool_calls": 1}
    agent = Agent("a", tools=[Deferred(CRM)], **options)
    estimate = agent.estimate(10)
    run = await agent.run("Go", budget=estimate.usd + estimate.largest_hold)
    assert run.cost <= estimate.usd < Agent("b", tools=CRM, **options).estimate(10).usd / 2
    assert max(turn.node.hold for turn in run.tree.children) <= estimate.largest_hold * 10**9


def test_check_suggests_it_and_looks_inside_it():
    [finding] = check(Agent("a", model=MODELS["anthropic"], tools=CRM))
    assert "Deferred" in finding.message
    vague = Agent("vague", model=MODELS["anthropic"])
    agent = Agent("a", model=MODELS["anthropic"], tools=[Deferred([*CRM, vague])])
    assert [finding.code for finding in check(agent)] == ["no-description"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Deferred("today")], "must be a function"),
        (lambda: [today, Deferred([today])], "two tools named"),
        (lambda: Deferred([today]), "must be a list"),
        (lambda: [Deferred([today], description="x" * 201)], "up to 200"),
    ],
)
def test_mistakes_show_where_the_agent_is_defined(make, message):
    with pytest.raises(ConfigError, match=message):
        Agent("a", tools=make())
