import pytest

from tenuto import Agent, Budget, RunFailed, Workflow
from tenuto.messages import Prompt, Reply, Request
from tenuto.models.backend import Window
from tenuto.testing import (
    FakeModel,
    Fakes,
    ModelRequestForbidden,
    assert_steps,
    call,
    fail,
    say,
    steps_of,
)
from tests.support.long_jobs import reader, writer
from tests.support.models import failure_of

agent = Agent("clerk", model="anthropic:claude-haiku-4-5")


async def test_prompts_count_invocations_and_not_retries_or_reasks(fake):
    model = fake("counter", fail(), "many", 1, 2)
    for _ in range(2):
        await Agent("counter", output=int).run("Count the sheep.")
    model.assert_prompted("sheep", times=2)
    model.assert_never_prompted("goats")
    with pytest.raises(AssertionError, match="Count the sheep"):
        model.assert_prompted("goats")
    with pytest.raises(AssertionError, match="0 times"):
        model.assert_never_prompted()


async def test_a_scripted_exception_fails_the_run(fake):
    fake(agent, KeyError("odd"))
    with pytest.raises(RunFailed, match="KeyError"):
        await agent.run("Go")


async def test_steps_are_named_once_each_and_in_order(fake):
    def lookup() -> None: ...

    lead = Agent("lead", tools=[agent, lookup])
    fake(lead, [call(agent, task="Go"), call(lookup)], "Done.")
    fake(agent, "Done.")
    run = await Workflow("flow").step(lead, "Go").run()
    assert steps_of(run) == ["lead", "clerk", "lookup"]
    assert_steps(run, "lead", "lookup", skipped=["other"])
    with pytest.raises(AssertionError, match="in that order"):
        assert_steps(run, "lookup", "lead")
    assert_steps(run, lead, lookup)
    for skipped in ["clerk"], "clerk", [agent], agent, lookup:
        with pytest.raises(AssertionError, match="not to run"):
            assert_steps(run, skipped=skipped)


def test_without_pytest_a_swallowed_problem_is_raised_on_leaving():
    with pytest.raises(ModelRequestForbidden), Fakes(), pytest.raises(RunFailed):
        agent.run_sync("Go")


def test_an_exhausted_script_is_a_problem(fake):
    fake(agent)
    with pytest.raises(RunFailed):
        agent.run_sync("Go")
    assert "has 0 scripted replies" in str(fake.take_problem())


def test_a_script_that_ends_at_a_reask_says_why_its_reply_was_refused(fake):
    fake("counter", "many")
    with pytest.raises(RunFailed):
        Agent("counter", output=int).run_sync("Count.")
    assert "valid integer" in str(fake.take_problem())


def test_a_misspelt_name_shows_beside_the_right_one(fake):
    fake("clrek", "Done.")
    with pytest.raises(RunFailed):
        agent.run_sync("Go")
    assert "'clerk' would call a real model (scripted: clrek)" in str(fake.take_problem())


async def test_a_reply_is_cut_at_the_output_limit_and_loses_its_calls():
    model, pieces = FakeModel(say("word " * 100, call("lookup"), reasoning="Hm. ")), []
    request = Request((Prompt(("Go",)),), max_tokens=6)
    reply = (await model.send(request, lambda kind, text: pieces.append(text))).reply
    assert (reply.text, reply.finish, reply.usage.output_tokens) == ("word " * 4, "length", 6)
    assert not reply.tool_calls
    assert "".join(pieces) == "Hm. " + reply.text


async def test_a_request_beyond_the_window_is_refused_and_uses_no_reply():
    model = FakeModel("First.", context_window=100)
    assert await model.window() == Window(100)
    long_call = Reply((call("write", text="word " * 100),))
    failure = await failure_of(model.send(Request((Prompt(("Go",)), long_call))))
    assert (failure.outcome, failure.retryable, failure.overflow.window) == ("rejected", False, 100)
    assert failure.overflow.tokens > 125
    assert (await model.send(Request((Prompt(("Go",)),)))).reply.text == "First."


async def test_a_fake_takes_the_output_limits_of_the_model_that_it_replaces(fake):
    model = fake("thinker", "Done.")
    await Agent("thinker", model="openai:gpt-5.5").run("Go")
    assert (model.default_max_tokens, model.most_output) == (16_384, 128_000)


async def test_compactions_and_top_ups_are_not_steps():
    flow = Workflow("flow").step(reader(notes=300)).step(writer())
    run = await (await flow.run("Go", budget=Budget(0.01, when_spent="wait"))).top_up(1)
    assert steps_of(run) == ["reader", *["read"] * 11, "writer"]
    assert_steps(run, "reader", "writer", skipped=["compaction", "budget"])
