"""Whatever a server sends, the run goes on."""

import base64
import json
import os

import pytest
from mcp.client.oauth import BearerAuth, ClientCredentialsAuth
from mcp.types import HEADER_MISMATCH
from starlette.responses import Response

from tenuto import Agent, AnswerRefused, ConfigError, Model, RunFailed, runs
from tenuto.mcp import MCPServer
from tenuto.messages import ToolCall
from tenuto.testing import call
from tests.mcp.plain_server import PlainServer, error, text, with_status
from tests.support.provider_server import MODELS

pytestmark = pytest.mark.sqlite_only


@pytest.fixture
async def plain():
    async with PlainServer().running() as server:
        yield server


@pytest.fixture
def use(plain, fake):
    """Run an agent whose model makes one call, and return the run and what the model is told."""

    async def run(reply=None, **options):
        agent = Agent("clerk", tools=[MCPServer("s", url=plain.url, **options)])
        model = fake(agent, reply or call("s_act"), "Done.")
        finished = await agent.run("Go")
        return finished, next(iter(model.tool_results), None)

    return run


def after(action):
    """A call that the model makes once something has happened while it was thinking."""

    def reply(request):
        action()
        return call("s_act")

    return reply


def events(*messages):
    def respond(id):
        *first, last = messages
        lines = (json.dumps({"jsonrpc": "2.0", **each}) for each in (*first, {"id": id, **last}))
        return Response("".join(f"data: {x}\n\n" for x in lines), media_type="text/event-stream")

    return respond


@pytest.mark.parametrize("status", [404, 400])
@pytest.mark.parametrize("names_id", [False, True])
async def test_a_lost_session_is_renewed_with_one_call(plain, use, status, names_id):
    plain.lost_status, plain.lost_names_id = status, names_id

    _, told = await use(after(plain.sessions.clear))

    assert (told.content, len(plain.calls)) == ("done", 1)


async def test_a_session_that_is_kept_open_is_renewed_between_runs(plain, fake):
    server = MCPServer("s", url=plain.url)
    agent = Agent("clerk", tools=[server])
    model = fake(agent, call("s_act"), "Done.")

    async with server.open():
        plain.sessions.clear()
        await agent.run("Go")

    assert (model.tool_results[0].content, len(plain.calls)) == ("done", 1)


async def test_a_server_that_has_gone_was_never_called(fake):
    running = PlainServer().running()
    plain = await running.__aenter__()

    async def stop_it(request):
        await running.__aexit__(None, None, None)
        return call("s_act")

    agent = Agent("clerk", tools=[MCPServer("s", url=plain.url)])
    model = fake(agent, stop_it, "Done.")

    assert (await agent.run("Go")).output == "Done."
    assert "s_act was not run" in model.tool_results[0].content


async def test_failures_are_sorted(plain, use):
    for reply, said, calls in [
        (error(-32603, "The disk is full"), "The disk is full", 1),
        (error(-32000, "No such order"), "No such order", 1),
        ({"result": {"content": [], "structuredContent": {"n": 7}, "isError": True}}, "7", 1),
        ({"result": {"content": [{"type": "hologram"}]}}, "The tool ran", 1),
        (Response(status_code=413), "was not run: HTTP 413", 1),
        (Response(status_code=429, headers={"Retry-After": "0"}), "done", 2),
    ]:
        plain.replies, plain.calls = [reply], []
        run, told = await use()
        assert (run.output, said in told.content, len(plain.calls)) == ("Done.", True, calls)

    for reply, said in [
        (Response(status_code=504), "HTTP 504"),
        (error(-32001, "Request timed out"), "Request timed out"),
        (error(-32000, "Connection closed"), "Connection closed"),
        (with_status(504, error(-32603, "Upstream") | {"id": None}), "HTTP 504"),
        (with_status(500, error(-32603, "Oops") | {"id": None}), "HTTP 500"),
        (with_status(200, error(-32603, "Oops") | {"id": None}), "Oops"),
        (with_status(400, error(-32000, "No valid session") | {"id": None}), "HTTP 400"),
        (Response(status_code=404), "HTTP 404"),
        (Response(status_code=202), "202"),
        (Response("<p>", media_type="text/html"), "text/html"),
        (Response("data: {\n\n", media_type="text/event-stream"), "Failed to parse"),
        (Response("{", media_type="application/json"), "Failed to parse"),
        (Response("", media_type="text/event-stream"), "without a response"),
    ]:
        plain.replies, plain.calls = [reply], []
        [wait] = (await use())[0].waits
        assert (wait.kind, said in wait.reason, len(plain.calls)) == ("outcome", True, 1)


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (404, -32602, "Order not found"),
        (400, -32602, "Charged card, but checkout session cs_1 has expired"),
        (400, HEADER_MISMATCH, "A code of the tool's own"),
        (403, -32000, "Step 2 of 2 is forbidden"),
        (429, -32000, "Sent 5 of 10 mails"),
        (500, -32603, "The disk is full"),
        (200, -32001, "Resource not found"),
        (200, -32000, "Connection closed by database"),
    ],
)
async def test_an_answered_error_is_told_after_one_call(plain, use, status, code, said):
    plain.replies = [with_status(status, error(code, said))]

    run, told = await use()

    assert (run.output, told.is_error, len(plain.calls)) == ("Done.", True, 1)
    assert said in told.content
    assert "not run" not in told.content


async def test_a_session_lost_after_a_call_does_not_show_that_it_never_ran(plain, use):
    plain.replies = [lambda _: plain.sessions.clear() or Response(status_code=404)]

    run, _ = await use()

    assert ([wait.kind for wait in run.waits], len(plain.calls)) == (["outcome"], 1)


async def test_an_error_that_every_session_gives_to_a_ping_is_an_answer(plain, use):
    plain.pong = with_status(404, error(-32601, "Nothing there"))
    plain.replies = [plain.pong]

    _, told = await use()

    assert (told.content, len(plain.calls)) == ("HTTP 404 Not Found (Nothing there)", 1)


async def test_a_call_may_be_in_doubt_twice(plain, use):
    plain.replies = [Response(status_code=504)] * 4
    run, told = await use(idempotent=True)
    assert (run.output, told.is_error, len(plain.calls)) == ("Done.", True, 2)

    run = await (await use())[0].rerun()
    assert ([wait.kind for wait in run.waits], len(plain.calls)) == (["outcome"], 4)


async def test_a_401_names_its_cause(plain, use):
    _, told = await use(after(lambda: setattr(plain, "token", "new")))
    assert "was not run: HTTP 401 Unauthorized (invalid_token, It has expired)" in told.content

    with pytest.raises(RunFailed, match=r"HTTP 401 Unauthorized \(invalid_token.*auth="):
        await use()
    with pytest.raises(RunFailed, match="401"):
        await use(auth=BearerAuth("old-token"))
    assert plain.calls == []


async def test_oauth_gets_a_token_and_renews_it(plain, use):
    plain.token = "unknown"
    auth = ClientCredentialsAuth(
        plain.url, issuer=plain.origin, client_id="me", client_secret="hush", scopes=[]
    )
    plain.replies = [lambda _: error(-32603, f"Bad luck, {plain.token}")]

    _, told = await use(after(lambda: setattr(plain, "token", "revoked")), auth=auth)

    assert (told.content, plain.issued, len(plain.calls)) == ("Bad luck, [redacted]", 2, 1)
    with pytest.raises(ConfigError, match="goes with url="):
        MCPServer("s", command=["program"], auth=auth)


ODD = {
    "letters": {"type": "string", "pattern": r"^\p{L}+$"},
    "group": {"type": "string", "pattern": "^(?<word>[A-Za-z]+)$"},
    "anything": {"type": "string", "pattern": "^[^]*$"},
    "count": {"type": "integer"},
    "old": {"$ref": "#/definitions/word"},
    "missing": {"$ref": "#/$defs/missing"},
    "endless": {"$ref": "#/properties/endless"},
    "again": {"$ref": "#/properties/count"},
    "whole": {"$ref": "#"},
    "elsewhere": {"$ref": "other.json"},
    "keys": {"patternProperties": {r"\p{L}": {}}, "additionalProperties": False},
}


async def test_a_schema_that_python_cannot_check_is_left_to_the_server(plain, use):
    plain.offer("act", properties=ODD, definitions={"word": {"type": "string"}})
    given = {"letters": "Quince", "group": "a", "anything": "b", "old": "c"}

    for arguments in given, {"missing": 1}, {"endless": 1}, {"keys": {"a": 1}}:
        assert (await use(call("s_act", **arguments)))[1].content == "done"
    assert (await use(call("s_act", **given, count="many")))[1].is_error

    waiting = await runs.load((await use(approval=True))[0].id)
    with pytest.raises(AnswerRefused, match="integer"):
        await waiting.approve(arguments=given | {"count": "many"})
    await waiting.approve(arguments=given, proceed=False)


@pytest.mark.parametrize("model", [*MODELS.values(), "qwen-3-coder", "llama-4"])
@pytest.mark.exhaustive
async def test_odd_schemas_can_be_sent_to_every_provider(plain, server, model):
    plain.offer("act", properties=ODD | {"any": True}, definitions={"word": {"type": "string"}})
    server.respond = lambda request: "Done."
    if ":" not in model:  # Their profiles write each reference out in place.
        address = os.environ["OPENAI_BASE_URL"]
        model = Model(f"ollama:{model}", base_url=address)

    run = await Agent("clerk", model=model, tools=[MCPServer("s", url=plain.url)]).run("Go")

    assert run.output == "Done."


async def test_sloppy_arguments_are_read_by_the_servers_schema(plain, use):
    seat = {"type": "object", "properties": {"row": {"type": "integer"}}}
    properties = {"seat": {"$ref": "#/definitions/seat"}, "note": {"type": ["string", "array"]}}
    plain.offer("act", properties=properties, definitions={"seat": seat})
    written = json.dumps({"seat": '{"row": "4",}', "note": "[1]"})

    run, _ = await use(ToolCall("s_act", written), approval=True)
    await run.approve()

    assert run.waits[0].arguments == {"seat": {"row": 4}, "note": "[1]"}
    assert plain.calls[0]["arguments"] == run.waits[0].arguments


async def test_names_that_would_clash_are_told_apart(plain, use):
    names = ["x" * 70 + "carrier", "x" * 70 + "postcode", "a.b", "a/b", "a_b", "y" * 70]
    plain.offer(*names)
    sent = []

    def call_each(request):
        sent.extend(tool.name for tool in request.tools)
        return [call(name) for name in sent]

    await use(call_each)

    assert sorted(each["name"] for each in plain.calls) == sorted(names)
    assert (max(map(len, sent)), sent[-2:]) == (64, ["s_a_b", "s_" + "y" * 62])


async def test_every_page_of_tools_is_read(plain):
    def page(name, cursor):
        return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], "nextCursor": cursor}

    plain.pages = {None: page("a", ""), "": page("b", "2"), "2": page("a", "2")}
    async with MCPServer("s", url=plain.url).open() as tools:
        assert [tool.name for tool in tools] == ["s_a", "s_b"]

    plain.pages = {}
    async with MCPServer("s", url=plain.url).open() as tools:
        assert tools == []


async def test_every_kind_of_content_is_shown_or_named(plain, use):
    encoded = base64.b64encode(b"<svg/>").decode()
    blocks = [
        {"type": "image", "data": encoded, "mimeType": "image/svg+xml"},
        {"type": "image", "data": encoded, "mimeType": "image/tiff"},
        {"type": "image", "data": "a", "mimeType": "image/png"},
        {"type": "audio", "data": encoded, "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "a://b", "blob": encoded, "mimeType": "text/csv"}},
        {"type": "resource_link", "uri": "a://c", "name": "c"},
    ]
    plain.pages[None]["tools"][0]["outputSchema"] = {"type": "object", "required": ["other"]}
    plain.replies = [{"result": {"content": blocks, "structuredContent": {"n": 1}}}]

    _, told = await use()

    unseen = ("image/tiff", "image/png", "audio/wav")
    notes = [f"[{kind} content, which models cannot be shown]" for kind in unseen]
    assert told.content == ["<svg/>", *notes, "<svg/>", blocks[-1], {"n": 1}]


async def test_notifications_and_requests_pass_before_a_long_result(plain, use):
    sample = {"messages": [], "maxTokens": 1}
    plain.replies = [
        events(
            {"method": "notifications/tools/list_changed"},
            {"method": "notifications/message", "params": {"level": "error", "data": "x"}},
            {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}},
            {"method": "notifications/unheard_of"},
            {"id": "a", "method": "ping"},
            {"id": "b", "method": "roots/list"},
            {"id": "c", "method": "sampling/createMessage", "params": sample},
            text("x" * 1_100_000),
        )
    ]

    assert len((await use())[1].content) == 1_100_000


@pytest.mark.parametrize("agrees", [True, False])
async def test_a_page_to_visit_first_is_a_question(plain, use, agrees):
    visit = {"mode": "url", "message": "Sign in.", "url": plain.origin, "elicitationId": "1"}
    plain.replies = [error(-32042, "Sign in first", data={"elicitations": [visit]})]

    run, _ = await use()
    assert plain.origin in run.waits[0].reason

    assert ((await run.resume(agrees)).output, len(plain.calls)) == ("Done.", 1 + agrees)
