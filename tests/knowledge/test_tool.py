from typing import Literal

import pytest

from tenuto import Agent, Price, RunFailed
from tenuto.knowledge import Document, KnowledgeBase
from tenuto.messages import Citation
from tenuto.testing import Fakes, ModelRequestForbidden, call

DOCUMENTS = [
    Document("a/1", "Refunds take five days.", title="Refunds", metadata={"org": "a", "year": 1}),
    Document("a/2", "Parcels leave on Monday.", metadata={"org": "a", "year": 2}),
    Document("b/1", "Refunds are secret.", metadata={"org": "b", "year": 1}),
]


async def test_an_agent_searches_and_its_sources_are_in_the_run(fake):
    kb = KnowledgeBase("docs", embedder="openai:text-embedding-3-small")
    fake.embeddings(price=Price(input=1, output=0))
    await kb.add(DOCUMENTS)
    agent = Agent("support", tools=[kb.as_tool(limit=1)])
    model = fake(agent, call("search_docs", query="refunds take days"), "Five days.")
    run = await agent.run("How long?")
    assert model.tool_results[0].content == [
        {"source": "a/1", "title": "Refunds", "text": "Refunds take five days."}
    ]
    cited = [Citation("a/1", "Refunds", "Refunds take five days.")]
    assert run.citations == (await agent.load(run.id)).citations == cited
    assert (run.usage.calls, float(run.cost), run.text) == (3, 5e-6, "Five days.")


async def test_the_model_can_narrow_the_filter_but_not_widen_it(kb, fake):
    await kb.add(DOCUMENTS)
    search = kb.as_tool(
        where=lambda ctx: {"org": ctx.deps}, narrow_by={"org": Literal["a", "b"], "year": int}
    )
    agent = Agent("support", tools=[search])
    attempts = [{}, {"year": 2}, {"org": "b"}, {"where": {"org": "b"}}, {"query": " "}]
    calls = [call(search, **{"query": "refunds", **more}) for more in attempts]
    model = fake(agent, calls, "Done.")
    run = await agent.run("Refunds?", deps="a")
    every, narrowed, widened, invented, blank = model.tool_results
    assert [found["source"] for found in every.content] == ["a/1", "a/2"]
    assert [found["source"] for found in narrowed.content] == ["a/2"]
    assert widened.content == "Nothing was found."
    assert invented.is_error
    assert blank.is_error
    assert {citation.source for citation in run.citations} == {"a/1", "a/2"}


@pytest.mark.parametrize("where", [lambda ctx: {"org": ctx.deps}, lambda ctx: None])
async def test_a_missing_tenant_fails_the_run(kb, fake, where):
    await kb.add(DOCUMENTS)
    agent = Agent("support", tools=[kb.as_tool(where=where)])
    fake(agent, call("search_docs", query="refunds"))
    with pytest.raises(RunFailed, match="filter"):
        await agent.run("Refunds?")


async def test_the_guard_refuses_a_real_embedder_only_when_it_is_used(fake):
    kb = KnowledgeBase("docs")
    agent = Agent("support", tools=[kb.as_tool()])
    fake(agent, "Hello.")
    assert (await agent.run("Hi")).output == "Hello."
    with pytest.raises(ModelRequestForbidden, match=r"fake\.embeddings"), Fakes():
        await kb.add(DOCUMENTS)


def test_an_estimate_counts_each_search_that_is_paid_for():
    def calls(embedder):
        tools = [KnowledgeBase("docs", embedder=embedder).as_tool()]
        model = "anthropic:claude-haiku-4-5"
        return Agent("a", model=model, tools=tools, max_steps=2, max_tool_calls=3).estimate().calls

    assert (calls("local:any"), calls("openai:text-embedding-3-small")) == (2, 5)


def test_an_estimate_notices_a_tool_of_ones_own_that_searches():
    paid = KnowledgeBase("paid", embedder="openai:text-embedding-3-small")

    async def look_up(question: str) -> int:
        return len(await paid.search(question))

    estimate = Agent("a", model="anthropic:claude-haiku-4-5", tools=[look_up]).estimate()

    assert "text-embedding-3-small" in estimate.unseen[0]
