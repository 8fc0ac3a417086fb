import json

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tenuto import Agent, RunFailed, Worker, Workflow, configure, tool
from tenuto.testing import FakeModel
from tests.support import generic
from tests.support.long_jobs import reader, writer
from tests.support.provider_server import MODELS

pytestmark = pytest.mark.sqlite_only


@tool(approval=True)
def pay(note: str) -> str:
    return "secret result"


clerk = Agent("clerk", model=MODELS["chat"], instructions="secret orders", tools=[pay])
flow = Workflow("flow").step(Agent("lead", model=MODELS["anthropic"], tools=[clerk]))


@pytest.fixture
def finished_spans(monkeypatch, server):
    server.respond = generic.respond
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    # The real setter works once in a process.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda: [s for s in exporter.get_finished_spans() if "tenuto.path" in s.attributes]


def lineage(span, spans):
    parent = next(
        (s for s in spans if span.parent and s.context.span_id == span.parent.span_id), None
    )
    return [*lineage(parent, spans), span.name] if parent else [span.name]


async def test_a_run_is_one_trace_across_a_wait_with_no_content(finished_spans, server):
    run = await (await flow.run("secret prompt")).approve()

    spans = finished_spans()
    calls = [span for span in spans if span.attributes.get("gen_ai.operation.name") == "chat"]
    assert len({span.context.trace_id for span in spans}) == 1
    assert lineage(calls[1], spans) == [
        "invoke_workflow flow",
        "invoke_agent lead",
        "execute_tool clerk",
        "invoke_agent clerk",
        "chat gpt-4.1-mini",
    ]
    assert len(calls) == len(server.requests) == 4
    assert sum(c.attributes["gen_ai.usage.input_tokens"] for c in calls) == run.usage.input_tokens
    assert sum(c.attributes["tenuto.cost_usd"] for c in calls) == pytest.approx(float(run.cost))
    assert {c.attributes["gen_ai.provider.name"] for c in calls} == {"anthropic", "openai"}
    assert "secret" not in "".join(span.to_json() for span in spans)


async def test_a_priced_tools_span_has_its_cost(finished_spans):
    @tool(price=0.25)
    def search() -> None: ...

    await Workflow("lookup").step(search).run({})

    costs = {span.name: span.attributes.get("tenuto.cost_usd") for span in finished_spans()}
    assert costs == {"execute_tool search": 0.25, "invoke_workflow lookup": None}


async def test_content_can_be_switched_on(finished_spans):
    configure(trace_content=True)

    await (await clerk.run("secret prompt")).approve()

    attributes = {key: value for span in finished_spans() for key, value in span.attributes.items()}
    first = json.loads(attributes["gen_ai.input.messages"])[0]
    assert first == {"role": "user", "parts": [{"type": "text", "content": "secret prompt"}]}
    assert json.loads(attributes["gen_ai.tool.call.result"]) == "secret result"


async def test_a_failure_is_marked_without_its_text(finished_spans):
    def broken() -> None:
        raise ValueError("secret")

    with pytest.raises(RunFailed):
        await Workflow("flow").step(broken).run()

    spans = finished_spans()
    assert [(s.status.is_ok, s.attributes["error.type"]) for s in spans] == [
        (False, "ValueError")
    ] * 2
    assert "secret" not in "".join(span.to_json() for span in spans)


async def test_workers_and_queued_branches_join_the_callers_trace(finished_spans):
    fan_out = Workflow("fan_out").map(Agent("reader", model=MODELS["chat"]), queue="default")

    async with Worker([fan_out]):
        with trace.get_tracer("test").start_as_current_span("request") as request:
            run = await fan_out.start(["a", "b"])
        await run.join()

    spans = finished_spans()
    assert {span.context.trace_id for span in spans} == {request.get_span_context().trace_id}
    assert [lineage(span, spans)[-3:] for span in spans if span.name.startswith("chat")] == [
        ["map reader", "invoke_agent reader", "chat gpt-4.1-mini"]
    ] * 2


@pytest.mark.parametrize(
    ("name", "provider", "model"),
    [
        ("qwen3:8b", "openai", "qwen3:8b"),
        ("my-finetune", "openai", "my-finetune"),
        ("ollama:qwen3:8b", "ollama", "qwen3:8b"),
        ("bedrock:amazon.nova-pro-v1:0", "aws.bedrock", "amazon.nova-pro-v1:0"),
        ("vertex:gemini-2.5-flash", "gcp.vertex_ai", "gemini-2.5-flash"),
        ("azure:gpt-4.1", "azure.ai.openai", "gpt-4.1"),
        ("openrouter:qwen/qwen3-8b:free", "openrouter", "qwen/qwen3-8b:free"),
        ("groq:llama", "groq", "llama"),
        ("mistral:small", "mistral_ai", "small"),
        ("deepseek:chat", "deepseek", "chat"),
        ("xai:grok-4", "x_ai", "grok-4"),
    ],
)
async def test_a_span_splits_a_name_only_at_a_providers_prefix(
    finished_spans, monkeypatch, name, provider, model
):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    await Agent("a", model=FakeModel("Hello.", name=name)).run("Hi")

    [chat] = [span.attributes for span in finished_spans() if span.name == f"chat {model}"]
    assert (chat["gen_ai.provider.name"], chat["gen_ai.request.model"]) == (provider, model)


async def test_a_summary_is_under_its_compaction_and_a_lowered_limit_is_given(finished_spans):
    await reader(notes=300).run("Go")
    await writer().run("Go", budget=0.05)

    spans = finished_spans()
    summary = next(span for span in spans if "summary" in span.attributes["tenuto.path"])
    assert lineage(summary, spans) == ["invoke_agent reader", "compaction reader", "chat fake"]
    assert spans[-2].attributes["gen_ai.request.max_tokens"] == 500
