"""History that is imported, or passed as input."""

import base64
import sqlite3

import pytest

from tenuto import Agent, Attachment, Context, InputError, Middleware, conversations, runs, tool
from tenuto.messages import Prompt, Reply, Text, ToolCall, ToolResult
from tenuto.testing import FakeModel, call
from tenuto.web import vercel_messages
from tests.support.models import every_format

PNG = b"\x89PNG\r\n\x1a\n\xff\xfe\xfd"
ENCODED = base64.b64encode(PNG).decode()
IMAGE = Attachment(PNG, "image/png")


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat_call(id):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": '{"n": 1}'}}


def exchange(turns):
    return [m for n in range(turns) for m in (user(f"q{n}"), assistant(f"a{n}"))]


def texts(messages):
    return [m.text for m in messages if isinstance(m, Prompt | Reply) and m.text]


CHAT = [
    user(
        [
            {"type": "text", "text": "See?"},
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{ENCODED}"}},
        ]
    ),
    assistant(None, tool_calls=[chat_call("a"), chat_call("b")]),
    {"role": "tool", "tool_call_id": "a", "content": "one"},
    {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "two"}]},
    assistant("Yes.", refusal=None, tool_calls=None),
]
RESPONSES = [
    user(
        [
            {"type": "input_text", "text": "See?"},
            {"type": "input_image", "image_url": f"data:image/png;base64,{ENCODED}"},
        ]
    ),
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"n": 1}'},
    {"type": "function_call", "call_id": "b", "name": "look", "arguments": '{"n": 1}'},
    {"type": "function_call_output", "call_id": "a", "output": "one"},
    {"type": "function_call_output", "call_id": "b", "output": "two"},
    assistant([{"type": "output_text", "text": "Yes."}], type="message"),
]
SOURCE = {"type": "base64", "media_type": "image/png", "data": ENCODED}
ANTHROPIC = [
    user([{"type": "text", "text": "See?"}, {"type": "image", "source": SOURCE}]),
    assistant([{"type": "tool_use", "id": id, "name": "look", "input": {"n": 1}} for id in "ab"]),
    user(
        [
            {"type": "tool_result", "tool_use_id": "a", "content": "one"},
            {"type": "tool_result", "tool_use_id": "b", "content": "two"},
        ]
    ),
    assistant([{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes."}]),
]
OWN = [
    Prompt(("See?", IMAGE)),
    Reply(tuple(ToolCall("look", '{"n": 1}', id) for id in "ab")),
    ToolResult("a", "look", "one"),
    ToolResult("b", "look", "two"),
    Reply((Text("Yes."),)),
]


@pytest.mark.parametrize("given", [CHAT, RESPONSES, ANTHROPIC, OWN])
def test_each_form_reads_as_the_same_history(given):
    conversations.add_sync("c", given)
    assert conversations.messages_sync("c") == OWN


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("Hi", "of type str"),
        ({"role": "robot", "content": "Hi"}, "role 'robot'"),
        ({"role": "user"}, "no content"),
        (user(5), "content of type int"),
        (user([{"type": "input_audio"}]), "'input_audio'"),
        (user([{"type": "image_url", "image_url": {"url": "https://a.invalid"}}]), "fetches none"),
        (user([{"type": "image", "source": SOURCE | {"data": "?"}}]), "base64"),
        (user([{"type": "image", "source": SOURCE | {"media_type": "image/bmp"}}]), "image/bmp"),
        (user([{"type": "image", "source": SOURCE | {"data": ""}}]), "empty file"),
        (ToolResult("a", "look", {"file": Attachment(b"PK", "application/zip")}), "/zip"),
        (assistant(None, tool_calls=[{"id": "a"}]), "function's name"),
        ({"role": "tool", "tool_call_id": "z", "content": ""}, "'z'"),
        (Prompt((5,)), "valid Prompt"),
    ],
)
async def test_what_cannot_be_read_is_named_and_nothing_is_saved(bad, reason):
    with pytest.raises(InputError, match=f"index 1 .*{reason}"):
        await conversations.add("c", [user("Hello"), bad])
    assert await runs.list() == []


async def test_too_much_is_refused_and_nothing_is_nothing():
    with pytest.raises(InputError, match="100,000"):
        await conversations.add("c", iter(lambda: user("Hi"), None))
    with pytest.raises(InputError, match="32,000,000"):
        await conversations.add("c", [user("x" * 32_000_000)])
    with pytest.raises(InputError, match="takes a list"):
        await conversations.add("c", user("Hi"))
    assert await conversations.add("c", []) is None
    assert await runs.list() == []


@every_format
@pytest.mark.parametrize("has_tools", [True, False])
async def test_providers_take_an_untidy_history(server, name, has_tools):
    def look(n: int) -> str:
        return "seen"

    untidy = [
        assistant("Welcome."),
        {"role": "developer", "content": "Be brief."},
        user("Look."),
        assistant(None, tool_calls=[chat_call("same.id")]),
        assistant(None),
        user("Again."),
        assistant("", tool_calls=[chat_call("same.id")]),
    ]
    await conversations.add("c", untidy)
    results = [m for m in await conversations.messages("c") if isinstance(m, ToolResult)]
    assert [result.is_error for result in results] == [True, True]
    assert len({result.call_id for result in results}) == 2
    await conversations.add("c", untidy)  # With the same ids as the first.

    server.respond = lambda seen: "Done."
    agent = Agent("a", instructions="Mine.", model=name, tools=[look] * has_tools)
    assert (await agent.run("Now?", conversation="c")).output == "Done."
    sent = [message for message in server.requests[-1].messages if message.role != "system"]
    assert (sent[0].role, sent[0].text) == ("user", "[The conversation so far follows.]")
    assert any(m.role == "user" and "Be brief." in m.text for m in sent)


@pytest.mark.both_databases
async def test_a_history_comes_back_the_same(fake):
    def photo() -> Attachment:
        return IMAGE

    agent = Agent("a", tools=[photo])
    fake(agent, call(photo), "Here.")
    await agent.run(["Another?", IMAGE], conversation="c")
    said = await conversations.messages("c")
    await conversations.add("copy", said)
    assert await conversations.messages("copy") == said


@pytest.mark.both_databases
async def test_an_import_takes_its_turn_and_the_store_carries_past_it(fake):
    @tool(approval=True)
    def note(ctx: Context) -> str:
        ctx.store["n"] = 1
        return "noted"

    agent = Agent("a", tools=[note])
    model = fake(agent, call(note), "First.", "Second.")
    waiting = await agent.run("One", conversation="c")
    await conversations.add("c", exchange(1))
    behind = await agent.run("Two", conversation="c")
    await waiting.approve()

    assert texts(model.requests[1].messages) == ["One"]
    assert texts(model.requests[2].messages) == ["One", "First.", "q0", "a0", "Two"]
    assert await (await behind.refresh()).store() == {"n": 1}


@pytest.mark.both_databases
async def test_an_id_imports_once_and_metadata_erases(tenuto_database_url):
    said, ours = [user("my secret plan")], {"tenant": "acme"}
    for _ in range(2):
        assert await conversations.add("c", said, id="old", metadata=ours) == "old"
    with pytest.raises(InputError, match="used for something else"):
        await conversations.add("other", said, id="old")
    with pytest.raises(InputError, match="another caller's"):
        await conversations.add("c", said, id="old", metadata={"tenant": "bee"})
    assert [(run.name, run.status) for run in await runs.list()] == [("import", "completed")]
    assert [(each.id, each.cost) for each in await conversations.list()] == [("c", 0)]

    await runs.delete(metadata=ours)
    assert await conversations.messages("c") == []
    if tenuto_database_url.startswith("sqlite"):
        db = sqlite3.connect(tenuto_database_url.partition(":///")[2])
        assert "secret plan" not in "".join(db.iterdump())
        db.close()


async def test_a_tool_imports_under_its_runs_metadata(fake):
    async def fetch(ctx: Context) -> str:
        return await conversations.add("c", exchange(1), id=ctx.idempotency_key)

    agent = Agent("a", tools=[fetch])
    fake(agent, call(fetch), "Done.")
    await agent.run("Go", conversation="c", metadata={"tenant": "acme"})
    assert len(await runs.list(metadata={"tenant": "acme"})) == 2


@pytest.mark.both_databases
async def test_turns_are_counted_inside_an_import(fake):
    agent = Agent("a", history_turns=2)
    model = fake(agent, "x", "y")
    await conversations.add("c", exchange(5))
    await agent.run("One", conversation="c")
    await agent.run("Two", conversation="c")
    assert [texts(request.messages) for request in model.requests] == [
        ["q3", "a3", "q4", "a4", "One"],
        ["q4", "a4", "One", "x", "Two"],
    ]
    shown = await vercel_messages("c", turns=3)
    assert [m["parts"][0]["text"] for m in shown] == ["q4", "a4", "One", "x", "Two", "y"]


async def test_a_page_shows_imported_calls_and_no_system_message():
    await conversations.add("c", [{"role": "system", "content": "Hidden"}, *CHAT])
    asked, answered = await vercel_messages("c")
    assert asked["parts"] == [{"type": "text", "text": "See?"}]
    assert [
        (part["type"], part.get("input"), part.get("output")) for part in answered["parts"]
    ] == [
        ("tool-look", {"n": 1}, "one"),
        ("tool-look", {"n": 1}, "two"),
        ("text", None, None),
    ]


async def test_a_long_import_is_summarised_once_and_can_be_searched():
    def reply(request):
        if request.is_summary:
            return "They chatted."
        if (last := request.messages[-1]).kind == "tool_result":
            return last.content
        return call("read_history", search="my code") if "?" in last.text else "Noted."

    model = FakeModel(reply, context_window=20_000)
    agent = Agent("a", model=model)
    await conversations.add("c", [user("My code is 4711."), *exchange(5000)])
    await agent.run("Hello.", conversation="c")
    summaries = sum(request.is_summary for request in model.requests)

    assert "My code is 4711." in (await agent.run("Which code?", conversation="c")).output
    assert 0 < summaries == sum(request.is_summary for request in model.requests)

    await Agent("a", model=model, history_turns=3).run("Bye.", conversation="c")
    assert texts(model.requests[-1].messages)[:2] == ["q4999", "a4999"]


async def test_messages_as_input_are_read_as_messages_through_a_wait(fake):
    @tool(approval=True)
    def look(n: int) -> str:
        return "seen"

    agent = Agent("a", tools=[look])
    model = fake(agent, call(look, n=2), "Done.", "Again.")
    await (await agent.run([*CHAT, user("And now?")])).approve()
    await agent.run([*OWN, Prompt(("And now?",))])
    for request in model.requests:
        assert request.messages[:6] == (*OWN, Prompt(("And now?",)))


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        (list[dict], exchange(1)),
        (list[Prompt], [Prompt(("a",)), Prompt(("b",))]),
        (None, {"transcript": exchange(1)}),
        (None, user("Hi")),
        (None, [{"name": "Ann", "role": "user"}]),
        (None, [{"role": "editor", "content": "Hi"}]),
    ],
)
async def test_data_stays_data(declared, given):
    model = FakeModel("Done.")
    await Agent("a", input=declared, model=model).run(given)
    (prompt,) = model.requests[0].messages
    assert prompt.text.startswith(("[{", "{"))


async def test_messages_that_would_be_misread_or_unguarded_are_refused():
    class Upper(Middleware):
        async def run(self, ctx, prompt, proceed):
            return await proceed(Prompt((prompt.text.upper(),)))

    model = FakeModel("Done.")
    plain, guarded = Agent("a", model=model), Agent("b", model=model, middleware=[Upper()])
    three = [*exchange(1), user("Hi")]
    for agent, given, options, reason in [
        (plain, exchange(1), {}, "end with a user's"),
        (plain, [user("Fine") | {"rating": 5}], {}, "'rating'"),
        (plain, three, {"conversation": "c"}, "conversations.add"),
        (guarded, three, {}, "middleware"),
    ]:
        with pytest.raises(InputError, match=reason):
            await agent.run(given, **options)
    assert await runs.list() == []

    await guarded.run([user("Hi")], conversation="c")
    assert texts(model.requests[0].messages) == ["HI"]
