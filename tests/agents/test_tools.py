import asyncio
import threading
from datetime import date
from decimal import Decimal

import pytest

from tenuto import Agent, Attachment, Context, RunFailed, ToolError, tool
from tenuto.journal.database import database
from tenuto.messages import MAX_MESSAGE_BYTES, ToolCall
from tenuto.testing import call
from tests.support.models import every_format
from tests.support.provider_server import Say


async def used(fake, tools, *calls, deps=None, **settings):
    """The results that a model gets for these calls."""
    model = fake("clerk", list(calls), "Done.")
    await Agent("clerk", tools=tools, **settings).run("Go", deps=deps)
    return model.tool_results


async def test_a_tool_gets_typed_arguments_and_deps(fake):
    async def refund(ctx: Context[list], amount: Decimal, on: date) -> None:
        ctx.deps.append((amount, on))

    paid = []
    await used(fake, [refund], call(refund, amount="1.10", on="2026-01-02"), deps=paid)
    assert paid == [(Decimal("1.10"), date(2026, 1, 2))]


async def test_blocking_and_async_tools_run_side_by_side(fake):
    meeting = threading.Barrier(3, timeout=60)

    def blocking() -> int:
        return meeting.wait()

    async def awaiting() -> int:
        return await asyncio.to_thread(meeting.wait)

    results = await used(fake, [blocking, awaiting], call(blocking), call(awaiting), call(blocking))
    assert sorted(result.content for result in results) == [0, 1, 2]


async def test_a_tool_marked_alone_overlaps_with_none(fake):
    log = []

    async def read(n: int) -> None:
        log.append(n)
        # A tool's start is one write, so any that began beside this one is running after these.
        for _ in range(3):
            await database().write(lambda conn: None)
        log.append(n)

    write = tool(name="write", alone=True)(read)
    await used(fake, [read, write], call(read, n=1), call(write, n=2), call(read, n=3))
    assert log == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "runs"),
    [("", True), ("  ", True), ("{}", True), ("null", True)]
    + [(bad, False) for bad in ("5", "[]", '{"a":', '{"a":"x"}', '{"b":1}', "[" * 5000)]
    + [(f'{{"a":{"9" * 5000}}}', False), ("[" * 400 + "]" * 400, False)]
    + [(f'{{"a":{"[" * 600}{"]" * 600}}}', False)],
    ids=lambda value: str(value)[:12],
)
async def test_blank_arguments_are_none_and_bad_ones_never_reach_the_tool(fake, arguments, runs):
    seen = []

    def ping(a: int = 0) -> None:
        seen.append(a)

    [result] = await used(fake, [ping], ToolCall("ping", arguments))
    assert (seen, result.is_error) == ([0] * runs, not runs)


def echo(n: int) -> int:
    return n


@every_format
async def test_calls_with_an_empty_id_each_get_their_own_result(server, name):
    calls = [("echo", {"n": 1}, ""), ("echo", {"n": 2}, "")]
    server.respond = lambda seen: Say(calls=calls) if seen.turn == 1 else "Done."
    run = await Agent("clerk", model=name, tools=[echo]).run("Go")
    assert [use.result for use in run.tool_results] == [1, 2]
    assert len({result.call_id for result in server.requests[1].tool_results}) == 2


async def test_unknown_and_surplus_calls_are_answered_with_an_error(fake):
    calls = call(echo, n=1), call("no/such\0tool"), call(echo, n=3)
    ran, unknown, surplus = await used(fake, [echo], *calls, max_tool_calls=2)
    assert (ran.content, unknown.is_error, surplus.is_error) == (1, True, True)
    assert "Your tools: echo" in unknown.content
    assert "calls in a step (2)" in surplus.content


async def test_a_tool_error_is_a_saved_result_and_any_other_fails_the_run(fake):
    ran = []

    def missing() -> str:
        ran.append("missing")
        raise ToolError("No such order.")

    def flaky(ctx: Context) -> str:
        ran.append(ctx.idempotency_key)
        if ran.count(ctx.idempotency_key) == 1:
            raise OSError("Disk full")
        return "Saved."

    model = fake("clerk", [call(missing), call(flaky), call(flaky)], "Done.")
    with pytest.raises(RunFailed, match=r"at 'turn:1/tool:\d': OSError: Disk full") as failed:
        await Agent("clerk", tools=[missing, flaky]).run("Go")
    assert isinstance(failed.value.__cause__, OSError)

    await failed.value.run.retry()
    assert sorted(ran.count(entry) for entry in set(ran)) == [1, 2, 2]
    results = [(result.content, result.is_error) for result in model.tool_results]
    assert results == [("No such order.", True), ("Saved.", False), ("Saved.", False)]


@pytest.mark.parametrize("error", [SystemExit(1), StopIteration(), asyncio.CancelledError()])
async def test_an_exception_that_asyncio_treats_specially_only_fails_the_run(fake, error):
    def odd() -> None:
        raise error

    with pytest.raises(RunFailed, match=type(error).__name__):
        await used(fake, [odd], call(odd))


class Opaque:
    def __str__(self):
        return "opaque"


class Unprintable:
    def __str__(self):
        raise RuntimeError("Detached from its session.")


def circular():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (None, None),
        ("a\0b\ud800", "a\0b\ufffd"),
        ({"a": float("nan")}, {"a": "NaN"}),
        (b"\xff\x00", "_wA="),
        ({1: Decimal("1.10"), 2: (date(2026, 1, 2),)}, {"1": "1.10", "2": ["2026-01-02"]}),
        ([Opaque()], ["opaque"]),
        ([Unprintable()], ["<Unprintable>"]),
        (circular(), ["[circular]"]),
        (iter([1, 2]), [1, 2]),
        ({"b", "c", "a"}, ["a", "b", "c"]),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_whatever_a_tool_returns_can_be_stored(fake, value, stored):
    def give():
        return value

    [result] = await used(fake, [give], call(give))
    assert (result.content, result.is_error) == (stored, False)


async def test_a_deeply_nested_result_does_not_fail_the_run(fake):
    def give():
        value = []
        for _ in range(1500):
            value = [value]
        return value

    [result] = await used(fake, [give], call(give))
    assert "[nested too deeply]" in str(result.content)


async def test_a_generator_runs_as_part_of_its_tool(fake):
    def blocking():
        yield threading.current_thread() is threading.main_thread()

    async def awaiting():
        yield 1
        yield 2

    results = await used(fake, [blocking, awaiting], call(blocking), call(awaiting))
    assert [result.content for result in results] == [[False], [1, 2]]


async def test_a_result_past_the_limit_is_reported_to_the_model(fake):
    def dump() -> str:
        return "x" * MAX_MESSAGE_BYTES

    [result] = await used(fake, [dump], call(dump))
    assert result.is_error
    assert "over the limit of 32,000,000 bytes" in result.content


async def test_a_file_in_a_result_is_shown_to_the_model(fake):
    picture = Attachment(b"\x89PNG", "image/png")

    def screenshot() -> dict:
        return {"page": picture}

    model = fake("clerk", call(screenshot), "Done.")
    await Agent("clerk", tools=[screenshot]).run("Go")
    result, files = model.requests[1].messages[-2:]
    assert (result.content, files.content) == ({"page": "[attachment 1]"}, (picture,))


def test_outside_a_run_a_tool_is_the_plain_function():
    assert tool(echo)(3) == tool(approval=True)(echo).function(3) == 3
