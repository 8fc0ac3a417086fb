"""`evaluate` and `debate`."""

import pytest
from pydantic import BaseModel

from tenuto import Agent, DebateResult, Evaluation, Review, Ruling, RunFailed, Step, Workflow


class Draft(BaseModel):
    text: str
    quality: int = 0


writer, critic = Agent("writer"), Agent("critic", output=Review)
pro, con, judge = Agent("pro"), Agent("con"), Agent("judge", output=Ruling)
OPEN, SETTLED = Ruling(conclusion="open", converged=False), Ruling(conclusion="yes", converged=True)


def review(score, feedback="more"):
    return Review(feedback=feedback, score=score, approved=score >= 9)


async def test_the_generator_sees_all_earlier_feedback(fake):
    drafts = fake(writer, "d1", "d2", "d3")
    reviews = fake(critic, review(3, "Shorter"), review(5, "Warmer"), review(9))

    result = (await Workflow("w").evaluate(writer, evaluator=critic).run("Write")).output

    assert (result.draft, result.satisfied, result.iterations) == ("d3", True, 3)
    assert result.review == review(9)
    assert all(part in drafts.prompts[2] for part in ("Write", "d2", "1. Shorter", "2. Warmer"))
    assert all(part in reviews.prompts[1] for part in ("Write", "d2"))


async def test_at_the_cap_the_best_draft_is_kept(fake):
    fake(writer, "d1", "d2", "d3")
    fake(critic, review(3), review(7), review(5))

    result = (await Workflow("w").evaluate(writer, evaluator=critic).run("Write")).output

    assert (result.draft, result.score, result.satisfied) == ("d2", 7, False)


async def test_a_generator_can_judge_itself(fake):
    own = Agent("own", output=Draft)
    fake(own, Draft(text="a", quality=6), Draft(text="b", quality=2))
    flow = Workflow("w").evaluate(
        own, until=lambda d: d.quality > 8, score=lambda d: d.quality, max_iterations=2
    )

    assert (await flow.run("Write")).output.draft == Draft(text="a", quality=6)


@pytest.mark.parametrize(("input", "draft"), [("easy", "first"), ("hard", "revised")])
async def test_easy_input_skips_the_review_of_an_earlier_draft(fake, input, draft):
    fake(writer, "first", "revised")
    reviews = fake(critic, review(3), review(9))
    flow = (
        Workflow("w")
        .step(writer)
        .evaluate(writer, evaluator=critic, first="writer", skip=lambda s: s.input == "easy")
    )

    result = (await flow.run(input)).output

    assert (result.draft, result.skipped) == (draft, input == "easy")
    assert len(reviews.requests) == (0 if result.skipped else 2)


async def test_a_first_draft_of_another_type_is_named():
    def write() -> str: ...

    with pytest.raises(RunFailed, match="'function' is not of the type that 'write' writes"):
        await Workflow("w").step(lambda: {}).evaluate(write, until=bool, first="function").run()


async def test_a_typed_workflow_can_revise_and_a_person_can_review():
    polish = Workflow("polish", input=Draft).step(lambda s: s.input.text + "!")
    person = Workflow("person").await_human("review", schema=Review)
    flow = Workflow("w").evaluate(
        polish, lambda s: {"text": s.input}, revise=lambda s: {"text": s.draft}, evaluator=person
    )

    run = await (await (await flow.run("hi")).resume(review(2))).resume(review(9))

    assert (run.output.draft, run.output.review) == ("hi!!", review(9))


async def test_later_steps_read_an_evaluation_as_its_draft_unless_they_ask_for_it(fake):
    def as_draft(draft: Draft) -> str:
        return draft.text

    def whole(result: Evaluation) -> str:
        return result.draft.text

    own = Agent("own", output=Draft)
    fake(own, lambda request: Draft(text="a"))
    model = fake(writer, lambda request: "read")
    loop = Workflow("loop").evaluate(own, until=bool)
    flow = loop.parallel(
        as_draft, whole, writer, Step(writer, "{{ '>' ~ previous }}", name="joined"), concurrency=1
    )

    run = await flow.run("Write")
    await Workflow("w").map(loop).step(writer).run(["Write"])

    shown = '{"text": "a", "quality": 0}'
    assert (run.output["as_draft"], run.output["whole"]) == ("a", "a")
    assert model.prompts == [shown, f">{shown}", f"[{shown}]"]


async def test_a_debate_ends_when_the_judge_finds_it_settled(fake):
    def summary(result: DebateResult) -> str:
        return f"{result.verdict.conclusion} after {len(result.transcript)}"

    fake(pro, "p1", "p2"), fake(judge, OPEN, SETTLED)
    against = fake(con, "c1", "c2")

    run = await Workflow("w").debate([pro, con], judge=judge).step(summary).run("Tabs?")

    result = run.outputs["debate"]
    assert [(s.round, s.speaker, s.content) for s in result.transcript] == [
        (1, "pro", "p1"),
        (1, "con", "c1"),
        (2, "pro", "p2"),
        (2, "con", "c2"),
    ]
    assert (result.converged, result.rounds, run.output) == (True, 2, "yes after 4")
    assert all(part in against.prompts[1] for part in ("Tabs?", "p1", "c1", "p2"))


async def test_speakers_see_a_window_and_the_judge_sees_all(fake):
    speaker = fake(pro, "s1", "s2", "s3", "s4")
    rulings = fake(judge, OPEN, OPEN)
    flow = Workflow("w").debate({"a": pro, "b": pro}, judge=judge, window=1, max_rounds=2)

    result = (await flow.run("Tabs?")).output

    assert (result.converged, result.rounds, result.verdict) == (False, 2, OPEN)
    assert [said in speaker.prompts[3] for said in ("s1", "s2", "s3")] == [False, False, True]
    assert all(said in rulings.prompts[1] for said in ("s1", "s2", "s3", "s4"))


async def test_a_debate_takes_its_own_prompts_and_convergence(fake):
    speaker = fake(pro, "p1")
    rulings = fake(writer, "DONE")
    flow = Workflow("w").debate(
        {"a": Step(pro, "{{ speaker }}, round {{ round }}: {{ topic }}"), "b": lambda _: "no"},
        "Is {{ input }} good?",
        judge=Step(writer, "{{ transcript }}"),
        until=lambda ruling: ruling == "DONE",
    )

    assert (await flow.run("tea")).output.converged
    assert speaker.prompts == ["a, round 1: Is tea good?"]
    assert rulings.prompts == ["[a, round 1]\np1\n\n[b, round 1]\nno"]


async def test_every_turn_of_a_debate_is_saved(fake):
    fake(pro, "p1"), fake(con, ValueError("down"), "c1"), fake(judge, SETTLED)

    with pytest.raises(RunFailed) as failed:
        await Workflow("w").debate([pro, con], judge=judge).run("Tabs?")

    assert [s.content for s in (await failed.value.run.retry()).output.transcript] == ["p1", "c1"]
