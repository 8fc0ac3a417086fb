"""The features hold together: any step may hold anything, and may wait anywhere."""

from decimal import Decimal

import pytest
from pydantic import BaseModel

from tenuto import Agent, BudgetExceeded, Review, Ruling, RunFailed, Step, Workflow, runs, tool
from tenuto.testing import assert_steps, call
from tests.support.provider_server import MODELS, Say


class Contract(BaseModel):
    text: str


class Risk(BaseModel):
    score: int


async def test_a_workflow_of_every_kind_of_step_waits_and_goes_on(fake):
    paid = []

    @tool(approval=True)
    def pay(amount: Decimal) -> str:
        paid.append(amount)
        return "paid"

    clerk = Agent("clerk", tools=[pay])
    financial, legal = Agent("financial", tools=[clerk]), Agent("legal")
    risk, writer = Agent("risk", output=Risk), Agent("writer")
    critic, judge = Agent("critic", output=Review), Agent("judge", output=Ruling)

    async def file_it(state) -> str:
        return (await writer.run(f"File {state.outputs['sign_off']}")).output

    review = (
        Workflow("review", input=Contract)
        .parallel(Step(financial, "{{ text }}"), Step(legal, "{{ text }}"))
        .step(risk, "{{ outputs.financial }} {{ outputs.legal }}")
        .when(lambda s: s[risk].score > 7, then=legal)
        .route(lambda s: s[risk].score, {3: writer}, "{{ previous.score }}")
        .evaluate(writer, "Improve", evaluator=critic, first="route")
        .debate([writer, legal], judge=judge)
        .map(lambda n: n * 2, over=lambda s: [1, 2, 3], name="doubled")
        .sleep(0.01)
        .await_event("payment.confirmed", schema=int)
        .await_human("sign_off", schema=bool)
        .step(file_it)
    )
    fake(financial, call(clerk, task="Pay 5"), "fine")
    fake(clerk, call(pay, amount=5), "done")
    fake(legal, "lawful", "objection")
    fake(risk, Risk(score=3))
    fake(writer, "first", "second", "argument", "filed")
    fake(
        critic,
        Review(feedback="Longer", score=3, approved=False),
        Review(feedback="", score=9, approved=True),
    )
    fake(judge, Ruling(conclusion="Sign", converged=True))

    run = await review.run({"text": "terms"})
    assert [wait.path for wait in run.waits] == [
        "parallel/financial/turn:1/tool:0/clerk/turn:1/tool:0/approval"
    ]
    await run.send("payment.confirmed", 10)
    run = await (await review.load(run.id)).approve(by="ana")
    assert run.progress.step == "sign_off"
    run = await run.resume(True)

    assert (run.output, paid) == ("filed", [Decimal(5)])
    assert run.outputs["evaluate"].draft == "second"
    assert run.outputs["debate"].verdict == Ruling(conclusion="Sign", converged=True)
    assert (run.outputs["doubled"], run.outputs["payment_confirmed"]) == ([2, 4, 6], 10)
    assert_steps(run, "financial", "clerk", "pay", "risk", "file_it")
    assert [(each.id, each.calls) for each in await runs.list()] == [(run.id, 14)]


async def test_a_budget_stop_and_a_failure_each_go_on_from_where_they_were(server):
    is_broken = True

    def lookup() -> str:
        if is_broken:
            raise ValueError("no connection")
        return "found"

    server.respond = lambda seen: Say(calls=[("lookup", {})]) if seen.turn == 1 else "Done."
    agent = Agent("support", model=MODELS["anthropic"], tools=[lookup])

    with pytest.raises(BudgetExceeded) as stopped:
        await agent.run("Where is it?", budget=0.001)
    with pytest.raises(RunFailed, match="no connection") as failed:
        await stopped.value.run.retry(budget=1)
    is_broken = False
    run = await failed.value.run.retry()

    assert (run.output, len(server.requests), run.cost) == ("Done.", 2, server.bill)
    assert (await run.request("turn:2")).messages[-1].content == "found"
