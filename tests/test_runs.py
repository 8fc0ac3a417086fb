"""`tenuto.runs`: every run, without its definition."""

from datetime import UTC, datetime

import pytest

from tenuto import Agent, ConfigError, InputError, Price, RunFailed, RunNotFound, Workflow, runs

pytestmark = pytest.mark.both_databases

done = Workflow("done").step(lambda s: s.context.metadata)
ask = Workflow("ask").await_human("ok", reason="Sure?")
broken = Workflow("broken").step(lambda: 1 / 0)


async def ids(**filters):
    return [run.id for run in await runs.list(**filters)]


async def test_filters_combine_and_the_newest_comes_first():
    await done.run(id="a", metadata={"team": "x", "n": 1, "who": {"a": 1, "b": 2}})
    middle = datetime.now(UTC)
    await ask.run(id="b", metadata={"team": "x", "n": "1"})
    with pytest.raises(RunFailed):
        await broken.run(id="c", metadata={"team": "100%_'"})

    assert await ids() == ["c", "b", "a"]
    assert await ids(name="ask") == await ids(status="waiting") == ["b"]
    assert await ids(metadata={"team": "x"}) == ["b", "a"]
    assert await ids(metadata={"team": "x", "n": 1}) == ["a"]
    assert await ids(metadata={"who": {"b": 2, "a": 1}}) == ["a"]
    assert await ids(metadata={"team": "100%_'"}) == ["c"]
    assert await ids(metadata={"team": "%"}) == await ids(name="ask", status="failed") == []
    assert await ids(since=middle) == await ids(since=middle.astimezone()) == ["c", "b"]
    assert await ids(until=middle) == ["a"]
    assert (await ids(limit=2), await ids(limit=2, before="b")) == (["c", "b"], ["a"])
    assert (await runs.list(status="failed"))[0].error == "ZeroDivisionError: division by zero"


async def test_metadata_reaches_steps_and_is_kept():
    run = await done.run(metadata={"ticket": 881})

    assert run.output == run.metadata == (await runs.list())[0].metadata == {"ticket": 881}


async def test_a_summary_has_the_cost_of_the_whole_tree(fake):
    fake("writer", "one", "two", price=Price(input=1, output=5))
    run = await Workflow("w").map(Agent("writer")).run(["a", "b"])

    [summary] = await runs.list()

    assert (summary.kind, summary.calls, summary.cost) == ("workflow", 2, run.cost)
    assert summary.cost > 0
    assert summary.created_at <= summary.ended_at


async def test_waits_are_those_that_can_be_answered_oldest_first():
    for run_id in "abcd":
        await ask.run(id=run_id)
    await (await ask.load("b")).resume()
    await (await runs.load("c")).cancel()
    with pytest.raises(RunFailed):
        await Workflow("w").parallel(ask, broken).run()

    assert [(w.run_id, w.reason) for w in await runs.waits()] == [("a", "Sure?"), ("d", "Sure?")]
    assert [wait.run_id for wait in await runs.waits(limit=1, offset=1)] == ["d"]


async def test_a_group_is_joined_once_all_of_it_has_ended():
    await done.run(id="a", group="g")
    waiting = await ask.run(id="b", group="g")

    with pytest.raises(TimeoutError):
        await runs.join_group("g", timeout=0.05)
    await waiting.resume()

    assert [run.id for run in await runs.join_group("g")] == ["a", "b"]


def test_scripts_need_no_async():
    ask.run_sync(id="a")

    assert runs.load_sync("a").waits == runs.waits_sync()
    assert [run.id for run in runs.list_sync()] == ["a"]


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ({"status": "done"}, InputError, "A status is one of"),
        ({"since": "yesterday"}, InputError, "take a datetime"),
        ({"metadata": ["team"]}, InputError, "must be a dict"),
        ({"name": "a\0"}, InputError, "printable"),
        ({"limit": 0}, ConfigError, "limit must be"),
        ({"before": "nope"}, RunNotFound, "'nope'"),
    ],
)
async def test_a_bad_filter_is_refused(filters, error, message):
    with pytest.raises(error, match=message):
        await runs.list(**filters)


async def test_a_run_is_loaded_only_by_its_own_id_and_definition():
    await ask.run(id="a")

    with pytest.raises(RunNotFound, match="no run with the id 'b'"):
        await runs.load("b")
    with pytest.raises(InputError, match="belongs to the workflow 'ask'"):
        await done.load("a")
