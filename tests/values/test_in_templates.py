"""A template reads a value as its object, and makes text from the JSON that it is shown as."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, RootModel

from tenuto import Agent, RunFailed, Workflow
from tests.values.test_omitted_fields import ANA, User
from tests.values.test_round_trips import Colour, returning

pytestmark = pytest.mark.sqlite_only


class Priority(Enum):
    LOW = 1
    HIGH = 2


class Shipment(BaseModel):
    order_id: UUID = Field(UUID(int=7), alias="orderId")
    due: date = date(2027, 1, 5)
    colour: Colour = Colour.RED
    total: Decimal = Decimal(10)
    rates: dict[int, str] = {1: "a"}
    margin: int = Field(84_000, exclude=True)


@dataclass
class Task:
    title: str
    priority: Priority


@dataclass
class Money:
    cents: int

    def __str__(self):
        return f"${self.cents / 100}"


class Skus(RootModel[list[str]]):
    pass


VALUES = {
    "it": Shipment(),
    "at": datetime(2027, 1, 5, 9),
    "tasks": [Task("b", Priority.HIGH), Task("a", Priority.LOW)],
    "labels": {"red": "Stop"},
    "by_colour": {Colour.RED: 1},
    "colours": [Colour.RED],
    "wanted": "red",
    "groups": defaultdict(list, a=[1]),
    "price": Money(150),
    "skus": Skus(["a", "b"]),
}


async def rendered(flow, template, input=None):
    return (await flow.step(lambda text: text, template, name="show").run(input)).output


@pytest.mark.parametrize(
    ("expression", "shown"),
    [
        ("it.total * 2", "20"),
        ("it.due.year", "2027"),
        ("it.rates[1] ~ it.rates['1']", "aa"),
        ("it.orderId[-2:] ~ it['orderId'][0]", "070"),
        ("it.due[:7] ~ it.due.split('-')[2]", "2027-0105"),
        ("it.items() | map('first') | join(' ')", "orderId due colour total rates"),
        ("it.get('absent', 'none') ~ it.absent | default('!')", "none!"),
        ("it.items is defined", "false"),
        ("it.colour ~ ' ' ~ at ~ ' ' ~ price", "red 2027-01-05T09:00:00 $1.5"),
        ("it.colour | upper ~ at | truncate(10, end='', leeway=0)", "RED2027-01-05"),
        ("colours | map('title') | join ~ tasks | join('', attribute='priority')", "Red21"),
        ("'%s %.2f' | format(it.colour, it.total) ~ ' %s' % it.colour", "red 10.00 red"),
        ("'{} {:%Y} {n:.1f}'.format(it.colour, it.due, n=it.total)", "red 2027 10.0"),
        ("'Due ' + it.due", "Due 2027-01-05"),
        ("it.colour == 'red' and it.colour in ['red', 'blue'] and it.colour == wanted", "true"),
        ("'2027-01-01' < it.due <= '2027-01-05' and 'due' in it and '2027' in it.due", "true"),
        ("wanted in colours and wanted in by_colour and it.colour in labels", "true"),
        ("wanted not in colours or it.colour != wanted or 'margin' in it", "false"),
        ("tasks | selectattr('priority', '>', 1) | map(attribute='title') | list", '["b"]'),
        ("[it] | selectattr('colour', 'eq', 'red') | list | length", "1"),
        ("labels[it.colour] ~ labels.get(it.colour) ~ by_colour.get(wanted)", "StopStop1"),
        ("tasks | sort(attribute='priority') | map(attribute='title') | join", "ab"),
        ("tasks | groupby('priority') | map(attribute='grouper.name') | join", "LOWHIGH"),
        ("([it, it] | sort(attribute='colour') | first).total * 2", "20"),
        (
            "(tasks | map(attribute='priority') | max).name ~ by_colour | dictsort",
            "HIGH[('red', 1)]",
        ),
        (
            "'{0.total:.1f} {0.due:%d} {0.colour.name} {1:>11}'.format(it, it.due)",
            "10.0 05 RED  2027-01-05",
        ),
        ("'{due}'.format(**it) ~ ' %(colour)s ' % it ~ ','.join(colours)", "2027-01-05 red red"),
        ("colours == ['red'] and it is mapping and it.colour is string", "true"),
        ("it.colour | length ~ ['a', 'b', 'c'][tasks[0].priority] ~ by_colour.red", "3c1"),
        ("labels.items() | join ~ '%s=%s' % (labels | dictsort)[0]", "('red', 'Stop')red=Stop"),
        ("'<' | e | e ~ '<' | safe | e", "&lt;<"),
        ("tasks[0].priority | int + it | length + tasks[0].priority * 2", "11"),
        ("tasks[0] | dictsort", '[["priority", 2], ["title", "b"]]'),
        ("groups.b ~ groups['c'] ~ groups | length", "[][]1"),
        ("skus | join(',')", "a,b"),
    ],
    ids=range(35),
)
async def test_a_value_is_read_as_an_object_or_as_its_json(expression, shown):
    assert await rendered(Workflow("flow"), f"{{{{ {expression} }}}}", VALUES) == shown


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        ("{% for key in it %}{{ key }} {% endfor %}", "orderId due colour total rates "),
        ("{% for _, value in it %}{{ value.year | default('-') }}{% endfor %}", "-2027---"),
        ("{% for sku in skus %}{{ loop.index ~ sku }}{% endfor %}", "1a2b"),
    ],
    ids=range(3),
)
async def test_a_loop_over_a_model_gives_its_shown_keys_or_fields(template, shown):
    assert await rendered(Workflow("flow"), template, VALUES) == shown


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'For ' ~ previous }}",
        "{{ [previous] | join }}",
        "{{ previous | string }} {{ dict(previous) }}",
        "{{ {'all': [previous]} | pprint }}",
        "{{ '%s' % previous }} {{ '%(it)s' % {'it': previous} }} {{ '%s' | format(previous) }}",
        "{{ '{}'.format(previous) }} {{ 'x' | replace('x', previous) }}",
        "{{ [{'k': 1, 'it': previous}] | groupby('k') | join }}",
        "{{ '{it} {it!r}'.format_map({'it': previous}) }}",
        "{{ previous | list }} {{ previous | items | list }}",
        "{% for name, value in previous %}{{ name }}={{ value }} {% endfor %}",
    ],
    ids=range(10),
)
@pytest.mark.parametrize(
    ("kind", "value", "field"), [(User, ANA, "ana"), (Shipment, Shipment(), "2027-01-05")]
)
async def test_no_way_of_making_text_shows_a_hidden_field(template, kind, value, field):
    text = await rendered(returning(kind, value), template)

    assert field in text
    assert "84000" not in text


async def test_an_evaluation_is_its_draft_where_text_is_needed(fake):
    fake("writer", "my draft")
    fake("critic", "Fine.")
    flow = Workflow("flow").evaluate(
        Agent("writer"), evaluator=Agent("critic"), until=lambda review: True
    )
    template = "{{ [previous | length, 'my' in previous, previous[:2], '>' + previous | indent] }}"

    assert await rendered(flow, template, "Write.") == '[8, true, "my", ">my draft"]'


async def test_an_operator_that_fails_names_its_template():
    with pytest.raises(RunFailed, match=r"template '\{\{ at \+ 1 \}\}' failed: TypeError"):
        await rendered(Workflow("flow"), "{{ at + 1 }}", VALUES)
