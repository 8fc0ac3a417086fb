"""`loop`, and the `required=` that it shares with `evaluate`."""

import cProfile
import pstats
from decimal import Decimal

import pytest
from pydantic import BaseModel

from tenuto import (
    Agent,
    Attachment,
    Budget,
    BudgetExceeded,
    ConfigError,
    DefinitionChanged,
    LoopResult,
    Review,
    Ruling,
    RunFailed,
    State,
    Worker,
    Workflow,
    runs,
)
from tenuto.inspection import mermaid
from tenuto.testing import steps_of
from tests.support.provider_server import MODELS, Say
from tests.support.workers import PATIENCE

pytestmark = pytest.mark.both_databases


class Offer(BaseModel):
    price: Decimal


W = Workflow("w")
writer, reader, critic = Agent("writer"), Agent("reader"), Agent("critic", output=Review)
billing, cards = Agent("billing"), Agent("cards")
ask = Workflow("ask").await_human("offer", reason="After {{ input }}", schema=Offer)


def halve(offer: Offer) -> Offer:
    return Offer(price=offer.price / 2)


def review(approved):
    return Review(feedback="Shorter", score=5, approved=approved)


@pytest.mark.parametrize(
    ("most", "price", "iterations", "limit"),
    [(5, 1, 3, None), (3, 1, 3, None), (2, 2, 2, "max_iterations")],
)
async def test_it_says_whether_the_condition_or_the_cap_ended_it(most, price, iterations, limit):
    flow = W.loop(halve, until=lambda offer: offer.price <= 1, max_iterations=most)

    run = await flow.run({"price": 8})

    assert run.output == LoopResult(Offer(price=price), limit is None, iterations, limit)
    assert (await flow.load(run.id)).output == run.output
    assert (await runs.load(run.id)).output["output"] == {"price": str(price)}


async def test_prompts_and_the_condition_see_the_latest_iteration(fake):
    def typed(result: LoopResult[str]) -> int:
        return result.iterations

    written, read = fake(writer, "a", "b"), fake(reader, "1", "2")
    flow = (
        W.loop(
            writer,
            "{{ iteration }}: {{ previous }}",
            until=lambda text, s: (text, s.previous, s.iteration) == (s.input, "b", 2),
        )
        .parallel(reader, typed)
        .step(reader, "{{ outputs.loop }} {{ outputs.loop.satisfied }}", name="again")
    )

    async with flow.stream("b") as events:
        seen = [event async for event in events]

    assert (written.prompts, read.prompts) == (["1: b", "2: a"], ["b", "b true"])
    assert seen[-1].run.outputs["typed"] == 2
    assert "loop/iteration:2" in [each.path for each in seen if each.type == "step_finished"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: W.loop(halve, until=None), "function of the body's output"),
        (lambda: W.loop(halve, until=lambda: True), "function of the body's output"),
        (lambda: W.loop(halve, until=lambda state: True), "or of that and the state"),
        (lambda: W.loop(halve, until=bool, max_iterations=0), "max_iterations"),
        (lambda: W.loop(ask, until=bool).step(writer, "{{ previous.output.cost }}"), ": price"),
        (lambda: W.loop(halve, until=bool).step(writer, "{{ outputs.loop.price }}"), ": output"),
        (lambda: W.when(bool, writer).evaluate(first="when", evaluator=critic), "otherwise="),
        (lambda: W.map(writer).evaluate(first="writer", evaluator=critic), "needs a generator"),
    ],
)
def test_mistakes_are_refused_at_definition(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


async def test_a_person_answers_each_iteration_and_each_ruling_is_made_once():
    judged = []
    flow = W.loop(ask, until=lambda offer: judged.append(offer.price) or offer.price < 5)

    async with Worker([flow]):
        run = await (await flow.start("nothing")).join(timeout=PATIENCE)
        run = await (await run.resume({"price": 9})).join(timeout=PATIENCE)
        assert run.waits[0].reason == 'After {"price": "9"}'
        run = await (await run.resume({"price": 4})).join(timeout=PATIENCE)

    assert (run.output.output, judged) == (Offer(price=4), [9, 4])


async def test_a_deploy_may_lower_the_cap_but_not_replace_the_body():
    run = await (await W.loop(ask, until=lambda _: False).run("x", id="r")).resume({"price": 1})

    with pytest.raises(DefinitionChanged, match="iteration:1"):
        await (await W.loop(halve, until=bool).load("r")).resume({"price": 2})
    run = await W.loop(ask, until=lambda _: False, max_iterations=1).load("r")

    assert (await run.resume({"price": 2})).output.iterations == 2


@pytest.mark.parametrize("step", ["loop", "evaluate"])
async def test_a_required_step_fails_at_its_cap_and_each_retry_allows_as_many_again(fake, step):
    model, published = fake(writer, "1", "2", ValueError("down"), "3", "4", "good"), []
    flow = getattr(W, step)(writer, until=lambda t: t == "good", max_iterations=2, required=True)
    attempt = flow.step(published.append, "{{ previous }}").run("Write")

    for message in r"not satisfied after \w+ 2", "down", r"not satisfied after \w+ 4":
        with pytest.raises(RunFailed, match=message) as failed:
            await attempt
        assert published == []
        attempt = failed.value.run.retry()
    run = await attempt

    assert (published, run.outputs[step].iterations, len(model.requests)) == (["good"], 5, 6)


async def test_a_rejected_draft_goes_back_to_the_chosen_specialist_with_its_task(fake):
    model, _ = fake(cards, "long", "short"), fake(critic, review(False), review(True))
    flow = W.route(lambda s: s.input, {"b": billing, "c": cards}, "Help with {{ input }}").evaluate(
        first="route", evaluator=critic, required=True
    )

    run = await flow.run("c")

    assert [each.draft for each in (await flow.load(run.id)).output.attempts] == ["long", "short"]
    assert steps_of(run) == ["route", "cards", "evaluate", "critic", "cards", "critic"]
    assert all(part in model.prompts[1] for part in ("Help with c", "long", "Shorter"))
    assert mermaid(flow).count("no, up to 3 drafts") == 2


async def test_an_author_keeps_its_attachments_through_a_wait(fake):
    model, picture = fake(writer, "one", "two"), Attachment(b"\x89PNG", media_type="image/png")
    person = Workflow("person").await_human("review", schema=Review)
    flow = W.step(writer, lambda s: ["Describe", picture]).evaluate(
        first="writer", evaluator=person
    )

    run = await (await (await flow.run()).resume(review(False))).resume(review(True))

    assert run.output.draft == "two"
    assert model.requests[1].messages[0].content[:2] == ("Describe", picture)


def priced(name, **options):
    return Agent(name, model=MODELS["anthropic"], **{"max_tokens": 2000} | options)


async def test_a_spent_budget_ends_the_loop_in_time_for_later_steps_to_answer(server):
    server.respond = lambda seen: Say("More.", output_tokens=1400)
    budget = Budget(0.08, when_spent="answer")

    def flow(**options):
        endless = W.loop(priced("body"), until=lambda _: False, max_iterations=50, **options)
        return endless.step(priced("last"))

    run = await flow().run("Go", budget=budget)

    result = run.outputs["loop"]
    assert (run.output, result.satisfied, result.limit_reached) == ("More.", False, "budget")
    assert result.iterations > 1
    assert run.cost == server.bill <= Decimal("0.08")
    with pytest.raises(BudgetExceeded):
        await flow(required=True).run("Go", budget=budget)


def never_content(seen):
    fields = {"feedback": "No.", "score": 3, "approved": False}
    fields |= {"conclusion": "Unclear.", "converged": False}
    if seen.output_schema:
        return Say(output=fields, output_tokens=900)
    return Say("More.", output_tokens=900)


def reviewed(**options):
    judge = priced("critic", output=Review)
    return W.evaluate(priced("writer"), evaluator=judge, **{"max_iterations": 50} | options)


def debated(**options):
    judge = priced("judge", output=Ruling)
    return W.debate([priced("pro"), priced("con")], judge=judge, **{"max_rounds": 50} | options)


@pytest.mark.parametrize("build", [reviewed, debated])
async def test_a_spent_budget_ends_other_rounds_in_time_for_later_steps_too(server, build):
    server.respond = never_content

    run = await build().step(priced("last")).run("Go", budget=Budget(0.1, when_spent="answer"))

    result, last = run.outputs.values()
    assert (result.limit_reached, last) == ("budget", "More.")
    assert run.cost == server.bill <= Decimal("0.1")


@pytest.mark.parametrize(("calls", "reviews"), [(1, 0), (2, 1), (3, 1), (4, 2)])
async def test_an_evaluation_keeps_the_draft_that_it_has_when_refused(server, calls, reviews):
    server.respond = never_content
    budget = Budget(calls=calls, when_spent="answer")

    result = (await reviewed().run("Go", budget=budget)).output

    assert (result.draft, result.satisfied, result.skipped) == ("More.", False, False)
    assert (result.iterations, result.limit_reached) == (reviews, "budget")
    with pytest.raises(BudgetExceeded):
        await reviewed(required=True).run("Go", budget=budget)


@pytest.mark.parametrize("calls", [3, 4, 5])
async def test_a_debate_keeps_the_last_round_that_was_ruled_on(server, calls):
    server.respond = never_content

    result = (await debated().run("Go", budget=Budget(calls=calls, when_spent="answer"))).output

    assert (result.rounds, len(result.transcript), result.limit_reached) == (1, 2, "budget")
    assert result.verdict == Ruling(conclusion="Unclear.", converged=False)
    with pytest.raises(BudgetExceeded):
        await debated().run("Go", budget=Budget(calls=2, when_spent="answer"))


async def test_a_cap_on_rounds_is_told_from_a_spent_budget(server):
    server.respond = never_content
    assert (await reviewed(max_iterations=1).run("Go")).output.limit_reached == "max_iterations"
    assert (await debated(max_rounds=1).run("Go")).output.limit_reached == "max_rounds"
    assert (await reviewed(until=bool).run("Go")).output.limit_reached is None


async def test_a_loop_waits_for_its_own_budget_and_repeats_nothing(server):
    budget = Budget(calls=2, when_spent="wait")
    run = await W.loop(priced("body"), until=lambda _: False, budget=budget).run("Go")
    assert (run.waits[0].budget, len(server.requests)) == ("loop", 2)

    assert (await run.top_up(calls=3)).output.iterations == len(server.requests) == 5


def test_estimates_count_every_iteration_and_only_the_dearest_author():
    body, dear = priced("body", max_steps=1), priced("dear", max_steps=1, max_tokens=4000)
    once, often = (W.loop(body, until=bool, max_iterations=n).estimate() for n in (1, 1000))
    assert (often.calls, often.unseen, often.nodes[-1].times) == (1000 * once.calls, (), 1000)
    assert often.usd >= 1000 * once.usd

    routed = W.route(lambda s: s.input, {1: body, 2: dear})
    returned = routed.evaluate(first="route", until=bool).estimate()
    named = routed.evaluate(dear, first="route", until=bool).estimate()
    assert (returned.calls, returned.usd >= named.usd) == (named.calls, True)


@pytest.mark.sqlite_only
async def test_work_grows_linearly_with_iterations():
    async def count_up(state: State) -> int:
        return int(state.previous + 1)

    async def calls_for(most):
        flow = W.loop(Workflow("body").step(count_up), until=lambda _: False, max_iterations=most)
        with cProfile.Profile() as profile:
            assert (await flow.run(0)).output.output == most
        counted = pstats.Stats(profile).stats.items()
        return sum(calls for (file, *_), (calls, *_) in counted if "tenuto" in file)

    assert await calls_for(200) < 11 * await calls_for(20)
