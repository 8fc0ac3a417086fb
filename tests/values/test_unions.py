"""A union's member is kept, and never guessed from its fields."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Generic, Literal, NamedTuple, TypeVar

import pytest
from pydantic import BaseModel, ConfigDict, RootModel, model_validator

from tenuto import (
    Agent,
    AnswerRefused,
    DefinitionChanged,
    InputError,
    NotContinued,
    RunFailed,
    Workflow,
    runs,
    tool,
)
from tenuto.testing import call
from tests.support.models import every_format
from tests.support.provider_server import Say

T = TypeVar("T")


class Approve(BaseModel):
    reason: str


class Deny(BaseModel):
    reason: str


@dataclass
class Flight:
    number: str
    price: int


class NoFlight(BaseModel):
    pass


class Case(BaseModel):
    rulings: dict[str, list[Approve | Deny | None]]
    appeal: "Case | None" = None


Verdict = Approve | Deny
DENY = Deny(reason="fraud")
CASE = Case(rulings={}, appeal=Case(rulings={"a": [DENY, None, Approve(reason="fine")]}))


@pytest.mark.both_databases
@pytest.mark.parametrize(
    ("kind", "value"),
    [(Verdict, DENY), (Case, CASE), (list[Approve] | list[Deny], [DENY])],
    ids=["alone", "deep", "lists"],
)
async def test_a_member_is_kept_whoever_gives_it(fake, kind, value):
    @tool
    def check(given: kind) -> kind:
        return given

    def decide(given: kind) -> kind:
        return check(given)

    judge = Agent("judge", output=kind)
    fake(judge, value)
    flow = (
        Workflow("flow", input=kind)
        .step(decide)
        .step(judge)
        .await_human("person", schema=kind)
        .await_event("event", schema=kind)
        .evaluate(judge, first="event", until=lambda _: True)
    )
    run = await (await flow.run(value)).send("event", value)
    with pytest.warns(NotContinued):
        await (await runs.load(run.id)).resume(value)

    outputs = (await flow.run(id=run.id)).outputs
    assert [outputs.pop("evaluate").draft, *outputs.values()] == [value] * 5


@every_format
async def test_a_model_names_its_member_and_is_asked_again_if_it_does_not(server, name):
    answers = iter([{"reason": "fraud"}, {"Deny": {"reason": "fraud"}}])
    server.respond = lambda seen: Say(output={"result": next(answers)})

    run = await Agent("judge", model=name, output=Verdict).run("Rule.")

    options = server.requests[0].output_schema["properties"]["result"]["anyOf"]
    assert [option["required"] for option in options] == [["Approve"], ["Deny"]]
    assert "this could be Approve or Deny" in str(server.requests[1].messages[-1])
    assert run.output == DENY


async def test_a_mistake_does_not_pass_for_the_member_with_no_fields(fake):
    wrong = {"number": "AK1", "price": "$350"}
    model = fake("search", wrong, {"Flight": wrong}, {"number": "AK1", "price": 350}, {})
    search = Agent("search", output=Flight | NoFlight)

    assert (await search.run("Find one.")).output == Flight("AK1", 350)
    assert all("price" in result.content for result in model.tool_results)
    assert len(model.tool_results) == 2
    assert (await search.run("Find another.")).output == NoFlight()


async def test_members_that_name_themselves_are_asked_for_as_they_are(fake):
    class Cat(BaseModel):
        kind: Literal["cat"]

    class Dog(BaseModel):
        kind: Literal["dog"]

    model = fake("vet", {"kind": "dog"})

    assert (await Agent("vet", output=Cat | Dog).run("Which?")).output == Dog(kind="dog")
    options = model.requests[0].output["properties"]["result"]["anyOf"]
    assert options == [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]


async def test_a_model_names_the_member_in_a_call_to_a_tool_or_a_workflow(fake):
    @tool
    def record(verdict: Verdict) -> str:
        return type(verdict).__name__

    filing = Workflow("filing", input=Verdict).step(lambda s: type(s.input).__name__)
    calls = [
        call(record, verdict=DENY),
        call(filing, task={"Deny": {"reason": "fraud"}}),
        call(record, verdict={"reason": "fraud"}),
    ]
    model = fake("clerk", calls, "Done.")
    await Agent("clerk", tools=[record, filing]).run("Go")

    first, second, unnamed = (result.content for result in model.tool_results)
    assert (first, second) == ("Deny", "Deny")
    assert "Say which" in unnamed


async def test_data_that_fits_two_members_is_refused_until_it_names_one():
    def decide() -> Verdict:
        return {"reason": "fraud"}

    asking = Workflow("ask", input=Verdict).await_human("verdict", schema=Verdict)
    run = await asking.run({"Deny": {"reason": "fraud"}}, id="r")

    with pytest.raises(AnswerRefused, match=r'Say which, as in \{"Deny": \.\.\.\}'):
        await run.resume({"reason": "fraud"})
    with pytest.raises(InputError, match="Say which"):
        await asking.run({"reason": "fraud"})
    with pytest.raises(RunFailed, match="Say which"):
        await Workflow("decide").step(decide).run()
    with pytest.raises(InputError, match="other input"):
        await asking.run(Approve(reason="fraud"), id="r")
    assert (await run.resume({"Deny": {"reason": "no"}})).output == Deny(reason="no")


async def test_a_step_that_takes_one_member_is_not_handed_another():
    def pay(approval: Approve) -> str:
        return "paid"

    with pytest.raises(RunFailed, match="does not fit 'pay'"):
        await Workflow("flow").step(lambda: DENY).step(pay).run()


async def test_an_approver_can_change_the_member():
    @tool(approval=True)
    def record(verdict: Verdict) -> Verdict:
        return verdict

    run = await Workflow("flow").step(lambda: record(Approve(reason="fraud"))).run()

    assert (await run.approve(arguments={"verdict": DENY})).output == DENY


async def test_a_member_that_a_deploy_removed_does_not_become_another():
    def before() -> Verdict:
        return DENY

    def after() -> Approve: ...

    run = await Workflow("flow").step(before, name="decide").run()

    with pytest.raises(DefinitionChanged, match="decide"):
        _ = (await Workflow("flow").step(after, name="decide").load(run.id)).output


class Later(BaseModel):
    note: str = ""


FOUND = {"number": "AK1", "price": 350}


@pytest.mark.parametrize("other", [NoFlight, Later])
@pytest.mark.parametrize(
    "answer",
    [
        {"flight": FOUND},
        {"Flight": FOUND, "note": "cheapest"},
        {"Flight": FOUND, "NoFlight": None},
        {"numbr": "AK1"},
    ],
    ids=["miscased", "padded", "both", "mistyped"],
)
async def test_a_malformed_answer_is_asked_for_again(fake, answer, other):
    fake("search", answer, {"Flight": FOUND})
    asking = await Workflow("ask").await_human("all", schema=list[Flight] | list[other]).run()

    assert (await Agent("search", output=Flight | other).run("Go")).output == Flight("AK1", 350)
    with pytest.raises(AnswerRefused):
        await asking.resume([answer])


async def test_an_unknown_key_does_not_spoil_data_that_plainly_means_one_member():
    run = await Workflow("ask").await_human("found", schema=Flight | NoFlight).run()

    assert (await run.resume(FOUND | {"gate": 7})).output == Flight("AK1", 350)


class Ruling(BaseModel):
    decision: Verdict
    appeal: "Ruling | None" = None
    checks: int = 0

    def __init__(self, **data):
        super().__init__(**data)
        self.checks *= 10

    @model_validator(mode="after")
    def count(self):
        self.checks += 1
        return self


async def test_a_model_with_its_own_init_gets_the_member_that_is_named(fake):
    named = {"decision": {"Deny": {"reason": "fraud"}}}
    model = fake("judge", {"decision": {"reason": "fraud"}}, named | {"appeal": named})

    ruling = (await Agent("judge", output=Ruling).run("Rule.")).output

    assert (ruling.decision, ruling.appeal.decision, ruling.checks) == (DENY, DENY, 10)
    assert "Say which" in model.tool_results[0].content


class Left(NamedTuple):
    reason: str


class Right(NamedTuple):
    reason: str


class Yes(RootModel[str]):
    pass


class No(RootModel[str]):
    pass


class Ok(BaseModel, Generic[T]):
    value: T


class Err(BaseModel, Generic[T]):
    value: T


class Checked(BaseModel):
    model_config = ConfigDict(revalidate_instances="always", from_attributes=True)

    reason: str


class Rechecked(Checked):
    pass


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Left | Right, Right("a")),
        (list[Left] | list[Right], [Right("a")]),
        (Yes | No, No("a")),
        (Ok[str] | Err[str], Err[str](value="a")),
        (tuple[str, Verdict], ("a", DENY)),
        (tuple[str, Approve] | tuple[str, Deny], ("a", DENY)),
        (Checked | Rechecked, Rechecked(reason="a")),
    ],
    ids=["named_tuple", "named_tuples", "root", "generic", "in_tuple", "tuples", "revalidated"],
)
async def test_a_member_of_any_shape_is_kept(fake, kind, value):
    given = []

    def note(it: kind) -> kind:
        given.append(it)
        return it

    judge = Agent("judge", output=kind, tools=[note])
    fake(judge, call("note", it=value), value)
    flow = Workflow("flow", input=kind).step(note).step(judge).await_human("person", schema=kind)

    run = await (await flow.run(value)).resume(value)

    assert list(map(repr, [*given, *run.outputs.values()])) == [repr(value)] * 5


@pytest.mark.parametrize(
    ("kind", "value"), [(Approve, DENY), (Checked, DENY), (Left, Right("a"))], ids=range(3)
)
async def test_an_instance_never_becomes_one_of_another_class(kind, value):
    def decide() -> kind | None:
        return value

    @tool(approval=True)
    def file(it: kind | None):
        return it

    asking = await Workflow("ask").await_human("it", schema=kind).run()
    filing = await Workflow("filing").step(lambda: file(None)).run()

    with pytest.raises(RunFailed, match="not of its declared type"):
        await Workflow("flow").step(decide).run()
    with pytest.raises(AnswerRefused):
        await asking.resume(value)
    with pytest.raises(AnswerRefused):
        await filing.approve(arguments={"it": value})


async def test_from_attributes_still_reads_an_object_that_is_no_record():
    def load() -> Checked:
        return SimpleNamespace(reason="a")

    assert (await Workflow("flow").step(load).run()).output == Checked(reason="a")


@pytest.mark.parametrize("container", [list, tuple])
@pytest.mark.parametrize("items", [[], [Deny(reason="late")]])
async def test_a_list_and_a_tuple_of_one_type_each_stay_what_they_are(container, items):
    decision = Approve | Deny
    review = Workflow("review").await_human(
        "all", schema=list[list[decision] | tuple[decision, ...]]
    )

    run = await (await review.run()).resume([container(items)])

    assert run.output == [container(items)]


@dataclass(frozen=True)
class Credit:
    amount: int


@dataclass(frozen=True)
class Debit:
    amount: int


async def test_a_set_of_members_that_look_alike_answers_a_nested_wait():
    entries = Workflow("entries").await_human("all", schema=frozenset[Credit | Debit])
    run = await Workflow("outer").step(lambda: entries.run_sync().output, name="ask").run()

    assert (await run.resume({Credit(1), Debit(1)})).output == {Credit(1), Debit(1)}
