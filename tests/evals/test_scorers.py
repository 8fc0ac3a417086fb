import json
from decimal import Decimal
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel

from tenuto import Agent, Context, Price, Workflow
from tenuto.errors import ConfigError, InputError
from tenuto.evals import Check, Judge, Match, Verdict, evaluate
from tenuto.testing import FakeModel, call, fail

PRICE = Price(input=1, output=1)


class Desk(Enum):
    CARDS = "lost_card"
    BILLS = "billing"


class Order(BaseModel):
    total: Decimal


class Triage(BaseModel):
    desk: Desk
    urgent: bool
    order: Order | None = None


class Ticket(BaseModel):
    subject: str
    age: int = 0


def answering(answer, output=str):
    return Agent("subject", output=output, model=FakeModel(lambda _: answer, price=PRICE))


async def outcomes(definition, expected, **options):
    report = await evaluate(definition, [("Hello", label) for label in expected], **options)
    return [result.outcome for result in report.models[0].results]


@pytest.mark.parametrize(
    ("field", "right", "wrong"),
    [
        ("desk", ["lost_card", "Lost Card", " LOST_CARD "], "billing"),
        ("urgent", [True, "TRUE", "yes", "1"], "no"),
        ("order.total", ["12.5", "12.50", 12.5], "125"),
    ],
)
async def test_a_field_matches_however_people_type_it(field, right, wrong):
    agent = answering({"desk": "lost_card", "urgent": True, "order": {"total": "12.50"}}, Triage)
    found = await outcomes(agent, [*right, wrong], score=Match(field))
    assert found == ["correct"] * len(right) + ["wrong"]


@pytest.mark.parametrize(
    ("output", "answer", "right", "wrong"),
    [
        (str, " Billing\n", "billing", "billing desk"),
        (str, "1.10", "1.10", "1.1"),
        (Literal["a", "A"], "A", "A", "a"),
        (int, 3, "3.0", "30"),
        (Order, {"total": "4"}, "4.00", "5"),
        (list[int], [1, 2], "[1,2]", "[2,1]"),
        (Ticket, {"subject": "a"}, {"age": 0, "subject": "a"}, {"age": 1, "subject": "a"}),
    ],
)
async def test_a_whole_output_matches_by_its_type(output, answer, right, wrong):
    assert await outcomes(answering(answer, output), [right, wrong]) == ["correct", "wrong"]


async def test_an_untyped_output_matches_by_its_value_and_a_missing_field_is_an_error():
    flow = Workflow("flow").step(lambda state: {"count": 3})
    assert await outcomes(flow, ["3.0", "4"], score=Match("count")) == ["correct", "wrong"]
    assert await outcomes(flow, ["3"], score=Match("size")) == ["error"]


async def test_labels_that_cannot_be_given_are_pointed_out():
    agent = answering("billing", Desk)
    report = await evaluate(agent, [("a", "Billing"), ("b", "biling")])
    assert report.notes == [
        "1 of 2 cases cannot be correct. Case 2 expects 'biling', and 'subject' can give only: "
        "lost_card, billing."
    ]
    with pytest.raises(InputError, match="No case could be correct"):
        await evaluate(agent, [("a", "biling")])


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (Match(), "has the fields desk, urgent, order"),
        (Match("dsk"), "no field 'dsk'. It has: desk, urgent, order"),
        (Match("desk.name"), "no field 'name'"),
        (Check(lambda answer: True), "takes 'answer'"),
        (Judge(Agent("chatty")), "needs output=Verdict"),
    ],
)
async def test_a_scorer_that_does_not_fit_is_refused(score, message):
    with pytest.raises(ConfigError, match=message):
        await outcomes(answering(None, Triage), ["billing"], score=score)


async def test_columns_become_a_typed_input(tmp_path):
    def read(ticket: Ticket) -> str:
        return f"{ticket.subject}{ticket.age + 1}"

    flow, file = Workflow("flow", input=Ticket).step(read), tmp_path / "cases.csv"
    file.write_text("Subject,Age,Expected\na,1,a2\nb,0,b1\n")
    assert (await evaluate(flow, file, input=["subject", "age"])).models[0].correct == 2
    assert (await evaluate(flow, file, input="subject")).models[0].correct == 1
    file.write_text("subject,age,expected\na,1,a2\nb,old,b1\n")
    with pytest.raises(InputError, match=r"Line 3 of .*age"):
        await evaluate(flow, file, input=["subject", "age"])


async def test_a_check_gets_what_it_names_and_its_own_faults_are_errors():
    def lookup(ctx: Context) -> str:
        """Look."""
        return ctx.deps

    async def check(output, row, run):
        assert row["do"] != "assert", "Too short."
        if row["do"] == "pass":
            return output == "Done." and run.tool_results[0].result == "shop"
        return {"no": False, "nothing": None}[row["do"]]

    model = FakeModel(lambda r: call(lookup) if len(r.messages) == 1 else "Done.")
    cases = [{"input": "Hi", "do": do} for do in ("pass", "no", "assert", "nothing", "raise")]
    agent = Agent("clerk", model=model, tools=[lookup])

    [only] = (await evaluate(agent, cases, score=Check(check), deps="shop")).models

    assert [r.outcome for r in only.results] == ["correct", "wrong", "wrong", "error", "error"]
    assert only.results[2].detail.startswith("Too short.")
    assert only.results[4].detail == "The check raised KeyError: 'raise'"
    assert (only.labels, only.confusion, only.macro_f1) == ([], None, None)


async def test_a_judge_keeps_its_model_and_its_cost_is_set_apart():
    def rule(request):
        question = json.loads(request.messages[0].text)
        if question["input"] == "break":
            return fail(retryable=False)
        return Verdict(passed=question["output"] == question["expected"], reason="Compared.")

    bench, writer = (
        FakeModel(rule, name="bench", price=PRICE),
        FakeModel(lambda _: "a", price=PRICE),
    )
    judge = Judge(Agent("judge", model=bench, output=Verdict))
    cases = [("one", "a"), ("two", "b"), ("break", "a")]

    report = await evaluate(Agent("writer"), cases, score=judge, models=[writer])

    [only] = report.models
    assert [r.outcome for r in only.results] == ["correct", "wrong", "error"]
    assert only.results[1].detail == "Compared."
    assert only.results[2].detail.startswith("The judge gave no verdict.")
    assert report.cost == only.cost + report.judge_cost > only.cost > 0
    await evaluate(Agent("writer"), cases[:2], score=judge, models=[writer])
    assert (len(writer.requests), len(bench.requests)) == (3, 3)

    lenient = Judge(Agent("judge", model=FakeModel(lambda _: True), output=bool))
    report = await evaluate(Agent("writer"), cases, score=lenient, models=[writer])
    assert (report.models[0].correct, len(writer.requests)) == (3, 3)


async def test_the_judge_is_under_the_evals_budget():
    dear = FakeModel(lambda _: True, price=Price(input=1000, output=1000))
    judge = Judge(Agent("judge", model=dear, output=bool))
    report = await evaluate(answering("a"), [("one", None)], score=judge, budget=0.01)
    assert (report.models[0].pending, report.models[0].errors, dear.requests) == (1, 0, [])
    assert report.cost > 0
