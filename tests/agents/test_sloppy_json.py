from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, BeforeValidator

from tenuto import Agent, tool
from tenuto.messages import OUTPUT_TOOL, ToolCall

pytestmark = pytest.mark.sqlite_only


class Seat(BaseModel):
    row: int
    note: str = ""
    aisle: bool | None = None


class Booking(BaseModel):
    seats: list[Seat]


READ = {
    '{"seats": "[{\\"row\\": 4}]"}': Seat(row=4),
    '{"seats": ["{\\"row\\": 4}"]}': Seat(row=4),
    '"{\\"seats\\": [{\\"row\\": 4}]}"': Seat(row=4),
    '```json\n{"seats": [{"row": 4, "note": "```"}]}\n```': Seat(row=4, note="```"),
    '{"seats": [{"row": 4, "note": "a,]",},],}': Seat(row=4, note="a,]"),
    '{"seats": [{"row": 4, "note": "a\nb"}]}': Seat(row=4, note="a\nb"),
    "{'seats': [{'row': 4, 'note': 'it\\'s \"True\"', 'aisle': True}]}": Seat(
        row=4, note='it\'s "True"', aisle=True
    ),
    '{seats: [{row: 4, note: "a//b"}]}': Seat(row=4, note="a//b"),
    '{"seats": [{"row": 4, "aisle": "null", "note": "[1]"}]}': Seat(row=4, note="[1]"),
}
SENT_BACK = [
    '{"seats": [{"row": 4}',
    '{"seats": [{"row": 4},',
    '{"seats": "[{\\"row\\": 4}"}',
    '```json\n{"seats": [{"row": 4}]',
    '{"seats": [{"row": 4, "row": 5}]}',
    '{"seats": [{"row": 4}]}{"seats": []}',
    '{"seats": [{"row": 4 5}]}',
    '{"seats": [,]}',
    '{"seats": [{"row": 4}, // ... and the rest\n]}',
    '{"seats": [{"row": 4, "note": "C:\\new\\dir"}]}',
    '{"seats": [{"row": 4, "note": front}]}',
    'It is not {"seats": []}',
    '{"seats": [{"row": 4}, // and 48 more\n]}',
    '{"seats": [{"row": 4} /* rest omitted */]}',
    '{"seats": [{"row": 100 // 4\n}]}',
    '{"seats": [{"row": "100 // 4"}]}',
    '{"seats": [{"row": "12//31//2026"}]}',
    '{"seats": [{"row": "`json50`"}]}',
    '{"seats": [{"row": 4, "aisle": "None"}]}',
    '{"seats": [{"row": 4, "note": NaN}]}',
    '{"seats": [{"row": 4, "note": 1e999}]}',
    '{"seats": [{"row": 4, 1e3: 0}]}',
    '{"seats": [{"row": 4, None: 0}]}',
    '{"seats": [{"row": 4, "note": "cd\ndir C:\\new"}]}',
    r"""{"seats": [{"row": 4, "note": "s/\'/x/"}]}""",
    r"{'seats': [{'row': 4, 'note': 'a\/b'}]}",
]


async def received(fake, annotation, text):
    got = []

    def book(seats):
        got.append(seats)

    book.__annotations__ = {"seats": annotation}
    agent = Agent("usher", tools=[book])
    model = fake(agent, ToolCall("book", text), "Done.")
    await agent.run("Book")
    assert model.tool_results[0].is_error == (not got)
    return got


@pytest.mark.parametrize("text", [*READ, *SENT_BACK])
async def test_json_is_read_only_if_it_has_one_meaning(fake, text):
    agent = Agent("planner", output=Booking)
    fake(agent, ToolCall(OUTPUT_TOOL, text), Booking(seats=[Seat(row=99)]))

    assert (await agent.run("Plan")).output.seats == [READ.get(text, Seat(row=99))]
    assert await received(fake, list[Seat], text) == ([[READ[text]]] if text in READ else [])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, "[1]"),
        (Any, "[1]"),
        (list[int] | str, "[1]"),
        (Annotated[list[str], BeforeValidator(lambda text: text.split(","))], ["[1]"]),
        (list[int] | None, [1]),
    ],
)
async def test_what_accepts_text_keeps_it(fake, annotation, value):
    assert await received(fake, annotation, '{"seats": "[1]"}') == [value]


class Named(BaseModel):
    kind: Literal["named"]
    value: str


class Listed(BaseModel):
    kind: Literal["listed"]
    value: list[int]


async def test_each_member_of_a_union_is_read_by_its_own_fields(fake):
    text = '{"seats": [{"kind": "named", "value": "[1]"}, {"kind": "listed", "value": "[1]"}]}'

    [seats] = await received(fake, list[Named | Listed], text)

    assert [each.value for each in seats] == ["[1]", [1]]


@pytest.mark.parametrize("text", ["", " ", "null", '""', '"{}"'])
async def test_empty_arguments_mean_none(fake, text):
    agent = Agent("clock", tools=[tool(name="now")(lambda: "noon")])
    model = fake(agent, ToolCall("now", text), "Done.")

    await agent.run("Time?")

    assert model.tool_results[0].content == "noon"


@pytest.mark.parametrize("text", ['{"result": "[\\"oak\\"]"}', '["oak"]'])
async def test_a_list_is_read_as_a_string_or_without_its_wrapper(fake, text):
    agent = Agent("trees", output=list[str])
    fake(agent, ToolCall(OUTPUT_TOOL, text))

    assert (await agent.run("One tree")).output == ["oak"]


@pytest.mark.parametrize(
    ("annotation", "texts", "value"),
    [
        (int, ["```json\n50\n```"], 50),
        (int, ["```json50```"], 99),
        (int, ["7 // 2"], 99),
        (int, ['{"result": 7}', '{"result":7}'], 7),
        (int, ['{"result": 7}', '{"result": 8}'], 99),
        (int | None, ["None"], 99),
        (int, ['"{\\"result\\": 7}"'], 7),
        (int | str, ['"{\\"result\\": 7}"'], 99),
    ],
)
async def test_an_answer_with_two_readings_is_asked_for_again(fake, annotation, texts, value):
    agent = Agent("counter", output=annotation)
    answers = [ToolCall(OUTPUT_TOOL, text) for text in texts]
    fake(agent, answers, ToolCall(OUTPUT_TOOL, '{"result": 99}'))

    assert (await agent.run("Count")).output == value


async def test_an_approver_sees_what_the_tool_gets(fake):
    @tool(approval=lambda seat: seat.row == 4)
    def book(seat: Seat) -> int:
        return seat.row

    agent = Agent("usher", tools=[book])
    model = fake(agent, ToolCall("book", '{"seat": "{\\"row\\": 4,}"}'), "Done.")

    run = await agent.run("Book")
    assert run.waits[0].arguments == {"seat": {"row": 4}}
    await run.approve()

    assert model.tool_results[0].content == 4


LONG = "12345678901234567.123456789012345678"


@pytest.mark.parametrize(
    ("annotation", "written", "read"),
    [
        (Decimal, LONG, Decimal(LONG)),
        (list[Decimal | None], f"[{LONG}, null,]", [Decimal(LONG), None]),
        (list[Decimal], f'"[{LONG}]"', [Decimal(LONG)]),
        (int, "9007199254740993.0", 9007199254740993),
        (float, LONG, float(LONG)),
        (dict[str, Any], f'{{"a": {LONG}}}', {"a": float(LONG)}),
        (float | str, "0.30000000000000004", 0.1 + 0.2),
    ],
)
async def test_a_long_number_keeps_the_digits_that_its_type_can(fake, annotation, written, read):
    got = []

    def pay(amount: annotation) -> None:
        got.append(amount)

    answer = ToolCall(OUTPUT_TOOL, f'{{"result": {written}}}')
    fake("clerk", ToolCall("pay", f'{{"amount": {written}}}'), answer)
    run = await Agent("clerk", tools=[pay], output=annotation).run("Go")

    assert repr([*got, run.output]) == repr([read, read])


async def test_a_list_without_its_wrapper_keeps_its_digits(fake):
    fake("clerk", f"[{LONG}]")
    assert (await Agent("clerk", output=list[Decimal]).run("Go")).output == [Decimal(LONG)]
