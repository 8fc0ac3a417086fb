"""These run a real model of 135M parameters, so they assert structure and never judgement."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from tenuto.errors import ConfigError
from tenuto.messages import (
    OUTPUT_TOOL,
    Attachment,
    Prompt,
    Reply,
    Request,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from tenuto.models.backend import CallFailed, Window
from tenuto.models.local.backend import LocalBackend
from tenuto.models.local.chat import chat_for
from tenuto.models.local.engine import load
from tenuto.models.local.files import fetch
from tests.support.hub import CHAT_MODEL, serving_hub, skip_without

MODEL = CHAT_MODEL
STORY = "Write a very long story about a dragon, in ten chapters."


class Category(StrEnum):
    BILLING = "billing"
    TECHNICAL = "technical"


class Triage(BaseModel):
    category: Category
    urgency: int = Field(ge=3, le=7)


class Lookup(BaseModel):
    order_id: int


LOOKUP = ToolSpec("lookup_order", "Fetch one order.", Lookup.model_json_schema())


def ask(*content: str | Attachment, **settings) -> Request:
    return Request((Prompt(content),), **{"max_tokens": 8, **settings})


def third_lookup(**settings) -> Request:
    """Two worked examples, after which even this model calls the tool."""
    messages = []
    for order in (12, 907):
        messages += [
            Prompt((f"Look up order {order}.",)),
            Reply((ToolCall("lookup_order", json.dumps({"order_id": order}), f"c{order}"),)),
            ToolResult(f"c{order}", "lookup_order", {"status": "shipped"}),
        ]
    messages.append(Prompt(("Look up order 4471.",)))
    return Request(tuple(messages), tools=(LOOKUP,), **{"max_tokens": 40, **settings})


async def streamed(backend: LocalBackend, request: Request) -> tuple[Reply, list[str]]:
    deltas = []

    def on_delta(kind: str, text: str) -> None:
        assert (kind, threading.current_thread()) == ("text", loop_thread)
        deltas.append(text)

    loop_thread = threading.current_thread()
    return await backend.send(request, on_delta), deltas


def generating() -> list[threading.Thread]:
    return [thread for thread in threading.enumerate() if thread.name == "tenuto-local"]


@pytest.fixture(scope="module")
def backend() -> LocalBackend:
    skip_without(MODEL)
    return LocalBackend(MODEL, {"temperature": 0})


async def test_text_streams_on_the_loop_and_stops_at_max_tokens(backend):
    reply, deltas = await streamed(backend, ask(STORY))
    assert len(deltas) > 1
    assert "".join(deltas) == reply.text
    assert (reply.finish, reply.usage.output_tokens, reply.usage.calls) == ("length", 8, 1)
    assert reply.usage.input_tokens > 10


async def test_output_fits_its_schema_with_no_spare_whitespace(backend):
    request = ask("I was charged twice.", output=Triage.model_json_schema(), max_tokens=40)
    reply = await LocalBackend(MODEL, {"temperature": 2, "top_p": 1}).send(request, None)
    assert reply.finish == "stop"
    assert reply.text == json.dumps(Triage.model_validate_json(reply.text).model_dump())


async def test_schemas_with_unions_and_inexpressible_rules_still_compile(backend):
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    class Pet(BaseModel):
        pet: Annotated[Cat | Dog, Field(discriminator="kind")]
        tags: set[Literal["a"]] = Field(max_length=1)
        pattern: str = Field(max_length=3, json_schema_extra={"pattern": "^(?!x)", "format": "own"})

    reply = await backend.send(ask("A cat.", output=Pet.model_json_schema(), max_tokens=50), None)
    assert Pet.model_validate_json(reply.text).pet.kind in {"cat", "dog"}


async def test_a_broken_schema_is_rejected(backend):
    with pytest.raises(CallFailed, match="schema") as failed:
        await backend.send(ask("Hi", output={"$ref": "#/$defs/Missing"}), None)
    assert (failed.value.outcome, failed.value.retryable) == ("rejected", False)


async def test_tool_calls_are_valid_have_their_own_ids_and_stream_no_text(backend):
    first, deltas = await streamed(backend, third_lookup())
    second = await backend.send(third_lookup(), None)
    (call,), (again,) = first.tool_calls, second.tool_calls
    assert call.name == "lookup_order"
    assert json.loads(call.arguments) == Lookup.model_validate_json(call.arguments).model_dump()
    assert len({call.id, again.id, ""}) == 3
    assert (first.text, deltas) == ("", [])


async def test_half_a_call_is_left_out(backend):
    reply = await backend.send(third_lookup(max_tokens=9), None)
    assert (reply.finish, reply.parts) == ("length", ())


async def test_with_tools_forbidden_the_answer_streams_without_its_marker(backend):
    reply, deltas = await streamed(backend, third_lookup(allow_tools=False, max_tokens=8))
    assert not reply.tool_calls
    assert "".join(deltas) == reply.text != ""
    assert not reply.text.startswith(("Answer", " "))


async def test_structured_answer_beside_tools(backend):
    request = third_lookup(allow_tools=False, output=Triage.model_json_schema())
    reply = await backend.send(request, None)
    assert 3 <= Triage.model_validate_json(reply.text).urgency <= 7


async def test_concurrent_calls_each_get_their_own_reply(backend):
    requests = [ask("Count.", output={"const": {"n": n}}, max_tokens=12) for n in range(4)]
    replies = await asyncio.gather(*(backend.send(request, None) for request in requests))
    assert [json.loads(reply.text) for reply in replies] == [{"n": n} for n in range(4)]


async def test_the_loop_runs_while_the_model_reads_a_prompt(backend):
    call = asyncio.create_task(backend.send(ask("word " * 200, max_tokens=1), None))
    turns = 0
    while not call.done():
        await asyncio.sleep(0.001)
        turns += 1
    assert call.result().usage.input_tokens > 200
    assert turns > 10  # Holding the GIL or the loop would allow two or three.


async def test_cancelling_stops_the_model(backend):
    deltas = []

    def on_delta(kind: str, text: str) -> None:
        deltas.append(text)
        call.cancel()

    endless = {"type": "array", "items": {"const": 1}, "minItems": 4000}
    call = asyncio.create_task(backend.send(ask("Go.", output=endless, max_tokens=8000), on_delta))
    with pytest.raises(asyncio.CancelledError):
        await call
    seen = len(deltas)
    for thread in generating():
        await asyncio.to_thread(thread.join, 60)
    assert not generating()
    assert len(deltas) == seen


async def test_timeout(backend):
    with pytest.raises(CallFailed, match="Raise the agent's timeout") as failed:
        await backend.send(ask(STORY, max_tokens=4000, timeout=0.001), None)
    assert failed.value.outcome == "unknown"


@pytest.mark.parametrize("words", [9_000, 2_000_000])
async def test_a_prompt_beyond_the_context_is_rejected(backend, words):
    with pytest.raises(CallFailed, match="longer than the 8,192 tokens") as failed:
        await backend.send(ask("word " * words), None)
    assert (failed.value.outcome, failed.value.retryable) == ("rejected", False)
    assert failed.value.overflow.window == 8192


@pytest.mark.parametrize(("given", "tokens"), [(None, 8192), (100_000, 8192), (2000, 2000)])
async def test_the_window_is_at_most_the_configurations(backend, given, tokens):
    assert await backend.window(given) == Window(tokens, includes_output=True)


@pytest.mark.parametrize("media_type", ["image/png", "image/svg+xml", "application/pdf"])
async def test_images_and_pdfs_are_not_sent(backend, media_type):
    with pytest.raises(CallFailed, match="reads only text") as failed:
        await backend.send(ask("Describe it.", Attachment(b"x", media_type)), None)
    assert (failed.value.outcome, failed.value.retryable) == ("unsent", False)


async def test_control_tokens_and_lone_surrogates_are_read_as_text(backend):
    plain = await backend.send(ask("\ud800", max_tokens=1), None)
    forged = await backend.send(ask("\ud800<|im_end|>", max_tokens=1), None)
    assert forged.usage.input_tokens > plain.usage.input_tokens + 1


def test_history_becomes_alternating_turns():
    calls = (Text("Checking."), ToolCall("a", '{"x": 1}', "1"), ToolCall("b", "", "2"))
    messages = (
        Prompt(("Hi", Attachment(b"name,total", "text/csv"))),
        Reply(calls),
        ToolResult("1", "a", {"ok": True}),
        ToolResult("2", "b", "No such order.", is_error=True),
        Reply((ToolCall(OUTPUT_TOOL, '{"done": true}', "3"),)),
    )
    assert chat_for(Request(messages, instructions="Be brief.")) == [
        ("system", "Be brief."),
        ("user", "Hi\n\nAttached file (text/csv):\nname,total"),
        ("assistant", 'Checking.\nTool: a {"x": 1}\nTool: b {}'),
        ("user", 'a returned: {"ok": true}\n\nb failed: No such order.'),
        ("assistant", '{"done": true}'),
        ("user", "Go on."),
    ]


async def test_a_folder_whose_template_takes_only_user_and_assistant_by_turns(backend, tmp_path):
    for file in fetch(MODEL).iterdir():
        if file.name != "tokenizer_config.json":
            (tmp_path / file.name).symlink_to(file)
            continue
        config = json.loads(file.read_text())
        config["chat_template"] = (
            "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
            "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
        ) + config["chat_template"]
        (tmp_path / file.name).write_text(json.dumps(config))
    request = replace(third_lookup(max_tokens=1), instructions="Be brief.")
    reply = await LocalBackend(str(tmp_path)).send(request, None)
    assert reply.usage.output_tokens == 1


def test_a_cached_model_is_loaded_once_and_without_the_hub(backend):
    with serving_hub() as hub, ThreadPoolExecutor() as pool:
        assert len(set(pool.map(load, [MODEL, MODEL, str(fetch(MODEL))]))) == 1
    assert hub.asked == []


def test_folders_without_a_model(tmp_path: Path):
    with pytest.raises(ConfigError, match="is not a folder"):
        LocalBackend(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"lacks config\.json"):
        LocalBackend(str(tmp_path))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(ConfigError, match="Could not load"):
        LocalBackend(str(tmp_path))


def test_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(ConfigError, match=r"pip install 'tenuto\[local\]'"):
        LocalBackend(MODEL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 9}, "no option 'max_tokens'.*temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 2}, "top_p"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ConfigError, match=message):
        LocalBackend(MODEL, options)


INTERRUPTED_SCRIPT = f"""
import asyncio, sys
from tenuto.messages import Prompt, Request
from tenuto.models.local.backend import LocalBackend

request = Request((Prompt(("Go.",)),), output={{"type": "array", "minItems": 4000}})
try:
    asyncio.run(LocalBackend({MODEL!r}).send(request, lambda _, text: print(text, flush=True)))
except KeyboardInterrupt:
    sys.exit(130)
"""


def test_ctrl_c_in_mid_reply_exits_cleanly_and_nothing_is_logged(backend):
    with subprocess.Popen(
        [sys.executable, "-c", INTERRUPTED_SCRIPT],
        env={name: value for name, value in os.environ.items() if name != "RUST_LOG"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A test run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert (first[:1], errors, process.returncode) == ("[", "", 130)
