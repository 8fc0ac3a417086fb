"""A run goes on under new code, unless what it has already done would no longer make sense."""

import pytest
from pydantic import BaseModel

from tenuto import Agent, DefinitionChanged, Workflow, tool
from tenuto.testing import call


class Risk(BaseModel):
    score: int


class StricterRisk(Risk):
    reason: str


def a() -> str:
    return "a"


def b() -> str:
    return "b"


def scored() -> Risk:
    return Risk(score=1)


def stricter() -> StricterRisk: ...


def unsettled(text: str) -> dict:
    return {"converged": False, "approved": False}


W = Workflow("w")
ask = Workflow("ask").await_human("ok")


def rows(run):
    return run.snapshot.record, [node.row() for node in run.snapshot.tree.below()]


async def test_a_waiting_run_survives_an_edit_and_an_append_but_not_an_insertion(fake):
    model = fake("risk", "low")
    old = W.step(Agent("risk"), "Assess {{ input }}").await_human("sign_off")
    edited = W.step(Agent("risk", instructions="Be strict."), "Rate {{ input }}")
    waiting = await old.run("NDA", id="r")

    inserted = await edited.step(a).await_human("sign_off").step(b).load("r")
    with pytest.raises(DefinitionChanged, match="'a' now comes before 'sign_off'"):
        await inserted.resume(True)
    assert rows(await waiting.refresh()) == rows(waiting)
    run = await (await edited.await_human("sign_off").step(b).load("r")).resume(True)

    assert run.outputs == {"risk": "low", "sign_off": True, "b": "b"}
    assert (model.prompts, run.progress.total) == (["Assess NDA"], 3)


REFUSED = {
    "removed": (W.step(a).step(ask), W.step(ask), "'a' has already begun"),
    "renamed": (W.step(a).step(ask), W.step(a, name="x").step(ask), "'a' has already begun"),
    "reordered": (W.step(a).step(b).step(ask), W.step(b).step(a).step(ask), "'b' now comes before"),
    "kind": (W.step(a).step(ask), W.sleep(0, name="a").step(ask), "'a' ran as kind 'function'"),
    "type": (
        W.step(scored).step(ask),
        W.step(stricter, name="scored").step(ask),
        "'scored' no longer validates .reason",
    ),
    "branch removed": (W.parallel(a, ask), W.parallel(ask), "'parallel/a' has already begun"),
    "branch added too late": (
        W.parallel(a).step(ask),
        W.parallel(a, b).step(ask),
        "'parallel' has already finished, without the step 'b'",
    ),
    "inner step added too late": (
        W.step(W.step(a)).step(ask),
        W.step(W.step(a).step(b)).step(ask),
        "'w' has already finished, without the step 'b'",
    ),
    "inner insertion": (W.step(W.step(ask)), W.step(W.step(a).step(ask)), "before 'w/ask'"),
    "route": (
        W.route(lambda s: 1, {1: ask, 2: a}),
        W.route(lambda s: 1, {1: a, 2: ask}),
        "'route/ask' has begun, and its decision now leads elsewhere",
    ),
    "when": (W.when(bool, ask, a), W.when(bool, a, ask), "'when/ask' has begun"),
    "speaker": (
        W.debate([a, ask], judge=unsettled),
        W.debate([b, a, ask], judge=unsettled),
        "'b:1' now comes before 'debate/a:1'",
    ),
    "first draft": (
        W.step(a).evaluate(ask, evaluator=unsettled),
        W.step(a).evaluate(ask, evaluator=unsettled, first="a"),
        "before 'evaluate/draft:1'",
    ),
}


@pytest.mark.parametrize(("old", "new", "message"), REFUSED.values(), ids=REFUSED)
async def test_a_change_to_what_ran_is_refused_by_name_until_it_is_undone(old, new, message):
    waiting = await old.run("x", id="r")

    with pytest.raises(DefinitionChanged, match=message):
        await (await new.load("r")).resume("yes")

    assert rows(await waiting.refresh()) == rows(waiting)
    assert (await waiting.resume("yes")).answers[0].answer == "yes"


ALLOWED = {
    "later step replaced": (W.step(ask).step(a), W.step(ask).step(b), "b"),
    "later step removed": (W.step(ask).step(a), W.step(ask), "yes"),
    "branch added in time": (W.parallel(ask), W.parallel(b, ask), {"b": "b", "ask": "yes"}),
    "other branch replaced": (W.when(bool, ask, a), W.when(lambda s: False, ask, b), "yes"),
    "prompt of a begun step": (W.step(ask, "old"), W.step(ask, lambda s: 1 / 0), "yes"),
}


@pytest.mark.parametrize(("old", "new", "output"), ALLOWED.values(), ids=ALLOWED)
async def test_a_change_to_what_has_not_run_takes_effect(old, new, output):
    await old.run("x", id="r")

    assert (await (await new.load("r")).resume("yes")).output == output


async def test_an_answer_saved_earlier_waits_for_code_that_fits():
    old = W.step(a).step(ask)
    saved = await (await old.run(id="r")).resume("yes", proceed=False)

    with pytest.raises(DefinitionChanged):
        await W.step(ask).run(id="r")

    assert rows(await saved.refresh()) == rows(saved)
    assert (await old.run(id="r")).output == "yes"


@pytest.mark.parametrize("new_prompt", ["new", None])
async def test_a_function_that_has_made_calls_keeps_the_prompt_that_it_had(new_prompt):
    @tool(approval=True)
    def post(text: str) -> str:
        return text

    def publish(text: str) -> str:
        return post(text)

    await W.step(publish, "old").run("input", id="r")

    assert (await (await W.step(publish, new_prompt).load("r")).approve()).output == "old"


async def test_an_agent_goes_on_under_new_instructions(fake):
    @tool(approval=True)
    def post() -> str:
        return "posted"

    model = fake("poster", call(post), "done")
    await W.step(Agent("poster", instructions="Old.", tools=[post]), "Post").run(id="r")

    with pytest.raises(DefinitionChanged, match="tool:0' has already begun"):
        await (await W.step(Agent("poster"), "Post").load("r")).approve()
    new = W.step(Agent("poster", instructions="New.", tools=[post]), "Post it")
    await (await new.load("r")).approve()

    assert (model.requests[1].instructions, model.requests[1].messages[0].text) == ("New.", "Post")


async def test_a_lowered_cap_lets_the_round_under_way_finish():
    def flow(cap, **options):
        return W.debate([a, ask], judge=unsettled, max_rounds=cap).evaluate(
            ask, evaluator=unsettled, max_iterations=cap, **options
        )

    await (await flow(3).run("x", id="r")).resume("first")
    run = await (await flow(1).load("r")).resume("second")
    assert [speech.content for speech in run.outputs["debate"].transcript][1::2] == [
        "first",
        "second",
    ]

    await (await flow(3).load("r")).resume("draft 1")
    run = await (await flow(1, skip=bool).load("r")).resume("draft 2")
    assert [attempt.draft for attempt in run.output.attempts] == ["draft 1", "draft 2"]
