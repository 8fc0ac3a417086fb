"""Whatever one provider said can be stored, and sent to any other within its bound."""

import gc
import weakref

import pytest
from pydantic import TypeAdapter

from tenuto.messages import Attachment, Prompt, Reasoning, Reply, Text, ToolCall, ToolResult
from tenuto.models.model import Model
from tenuto.pricing.bounds import Anchor
from tenuto.pricing.limits import to_usd
from tests.support.models import HELLO, LOOKUP, SCORE, ask, every_format, streamed_or_not
from tests.support.provider_server import MODELS, Say

REPLY = TypeAdapter(Reply)
PDF = Attachment(b"%PDF-1.4" + b"/Page" * 20, "application/pdf")


def stored(reply: Reply) -> Reply:
    return REPLY.validate_json(REPLY.dump_json(reply))


def results(reply: Reply, content="done") -> list[ToolResult]:
    return [ToolResult(call.id, call.name, content) for call in reply.tool_calls]


@every_format
@pytest.mark.parametrize("second", MODELS.values(), ids=MODELS)
@streamed_or_not
async def test_a_turn_made_by_one_provider_is_valid_on_another(server, name, second, on_delta):
    calls = [("lookup", {"id": 1}), ("lookup", {"id": 2})]
    server.respond = lambda seen: Say("Looking.", calls, reasoning="I need both.")
    reply = (await Model(name).send(ask(tools=(LOOKUP,)), on_delta)).reply
    assert stored(reply) == reply

    await Model(second).send(ask(HELLO, stored(reply), *results(reply), tools=(LOOKUP,)))
    seen = server.requests[-1]
    assert [call.arguments for call in seen.messages[1].calls] == [{"id": 1}, {"id": 2}]
    assert [result.content for result in seen.tool_results] == ["done", "done"]
    signed = any(signature.startswith("c2lnbmVk") for signature in seen.messages[1].signatures)
    assert signed == (name == second != MODELS["chat"])


@every_format
@streamed_or_not
@pytest.mark.parametrize("given", ["", "same", "functions.lookup:0", "x" * 100])
async def test_every_call_gets_its_own_portable_id(server, name, on_delta, given):
    server.respond = lambda seen: Say(calls=[("lookup", {"id": n}, given) for n in (1, 2)])
    model, messages = Model(name), [HELLO]
    for _ in range(3):
        reply = (await model.send(ask(*messages, tools=(LOOKUP,)), on_delta)).reply
        messages += [reply, *results(reply)]
    assert len({result.call_id for result in server.requests[-1].tool_results}) == 4


@pytest.mark.parametrize("name", [MODELS["chat"], MODELS["responses"]])
@streamed_or_not
async def test_broken_arguments_arrive_as_written(server, name, on_delta):
    written = ["", "null", "5", "[]", '{"a":']
    server.respond = lambda seen: Say(calls=[("lookup", text) for text in written])
    reply = (await Model(name).send(ask(tools=(LOOKUP,)), on_delta)).reply
    assert [call.arguments for call in reply.tool_calls] == written


@every_format
async def test_an_awkward_history_is_accepted(server, name):
    written = ["", " ", "null", "5", "[]", '{"a":', '{"a": "\\ud800"}']
    calls = [ToolCall("no.such tool", text, f"c{n}") for n, text in enumerate(written)]
    contents = [None, "", [], {"a": [1]}, "\ud800", 0, "x"]
    request = ask(
        Prompt(("",)),
        Reply(()),
        Prompt(("Again \ud800",)),
        Reply((Reasoning("Only thought."),), "length"),
        HELLO,
        Reply((Text(" \n"), *calls)),
        Prompt(("Hurry.",)),
        *(ToolResult(c.id, c.name, v, not v) for c, v in zip(calls, contents, strict=True)),
        instructions="\udfff",
        tools=(LOOKUP,),
    )
    model = Model(name)
    answer = await model.send(request)

    seen = server.requests[0]
    assert [message.role for message in seen.messages] == ["user", "assistant", "user"]
    assert [result.is_error for result in seen.tool_results] == [not v for v in contents]
    assert answer.reply.usage.input_tokens <= model.bound(request)


@every_format
@streamed_or_not
async def test_lone_surrogates_in_a_reply_are_replaced(server, name, on_delta):
    server.respond = lambda seen: Say("a\ud800b", [("lookup", {"id": "\udc00"})], chunks=1)
    reply = (await Model(name).send(ask(tools=(LOOKUP,)), on_delta)).reply
    assert stored(reply).text == "a\ufffdb"


@every_format
async def test_the_hold_covers_the_bill_on_every_turn(server, name):
    def respond(seen):
        return Say("数" * 50, [("lookup", {})], reasoning="Hm.", output_tokens=seen.max_tokens)

    server.respond = respond
    model, messages, anchor = Model(name), [HELLO], None
    for _ in range(6):
        request = ask(*messages, tools=(LOOKUP,), output=SCORE, max_tokens=200, cache=True)
        bound, before = model.bound(request, anchor), server.bill
        reply = (await model.send(request)).reply
        assert reply.usage.input_tokens <= bound <= model.bound(request)
        assert server.bill - before <= to_usd(model.worst_case(bound, 200))
        anchor = Anchor(len(messages), reply.usage.input_tokens)
        messages += [reply, *results(reply, {"rows": ["é" * 500]})]


@every_format
@pytest.mark.parametrize(
    "attachment", [Attachment(b"\x89PNG", "image/png"), PDF, Attachment(b"a,b\n1,2", "text/csv")]
)
async def test_attachments_arrive_within_the_bound(server, name, attachment):
    model, request = Model(name), ask(Prompt(("Read this.", attachment)))
    answer = await model.send(request)
    [message] = server.requests[0].messages
    assert attachment.data in b"".join([message.text.encode(), *(f[1] for f in message.files)])
    assert answer.reply.usage.input_tokens <= model.bound(request)


@pytest.mark.parametrize("name", [MODELS["anthropic"], MODELS["responses"], MODELS["gemini"]])
async def test_a_counter_tightens_the_bound_on_a_pdf(server, name):
    model = Model(name)
    request = ask(Prompt(("Read.", PDF)), instructions="Be brief. " * 999, tools=(LOOKUP,))
    counted = await model.count(request)
    assert (server.requests, server.bill) == ([], 0)
    billed = (await model.send(request)).reply.usage.input_tokens
    assert billed < counted < 1.5 * billed < model.bound(request)


async def test_no_count_where_there_is_no_counter_or_it_fails(server):
    assert await Model(MODELS["chat"]).count(ask()) is None
    assert await Model(MODELS["anthropic"]).count(ask(ToolResult("lost", "lookup"))) is None


async def test_a_model_does_not_keep_messages_alive(server):
    model, prompt, reply = Model(MODELS["chat"]), Prompt(("Hi",)), Reply((Text("Hello"),))
    await model.send(ask(prompt, reply, HELLO))
    watched = [weakref.ref(prompt), weakref.ref(reply)]
    del prompt, reply
    gc.collect()
    assert [ref() for ref in watched] == [None, None]
