"""Templates are checked at definition, and run data is only ever inserted."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from tenuto import Agent, ConfigError, InputError, RunFailed, Step, Workflow

pytestmark = pytest.mark.sqlite_only


@dataclass
class Party:
    name: str


class Contract(BaseModel):
    text: str
    party: Party


class Note(TypedDict):
    body: str


def echo(text: str) -> str:
    return text


async def rendered(template, input, input_type=None):
    return (await Workflow("w", input=input_type).step(echo, template).run(input)).output


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ text ", "is not valid"),
        ("{{ text | shout }}", "No filter named 'shout'"),
        ("{{ txet }}", "uses txet, which is not a known name. Available: text, party"),
        ("{{ item }}", "uses item"),
        ("{{ input.txet }}", "uses input.txet"),
        ("{{ party.nmae }}", "uses party.nmae"),
        ("{{ outputs['echo'] }}", "not an earlier step"),
        ("{{ outputs.extract.party.nmae }}", "uses outputs.extract.party.nmae"),
        ("{% for c in outputs.extract.clauses %}{% endfor %}", "not a field"),
        ("{{ outputs.note.title }}", "not a field. Available: body"),
        ("{{ outputs.inner.score }}", "uses outputs.inner.score"),
        ("{{ previous.score }}", "uses previous.score"),
    ],
)
def test_a_bad_template_is_refused_at_definition(template, message):
    flow = (
        Workflow("w", input=Contract)
        .step(Agent("extract", output=Contract))
        .step(Agent("note", output=Note))
        .step(Workflow("inner").step(Agent("writer")))
    )
    with pytest.raises(ConfigError, match=message):
        flow.step(echo, template)


def test_a_branch_cannot_refer_to_its_sibling():
    with pytest.raises(ConfigError, match="not an earlier step"):
        Workflow("w").parallel(Agent("a"), Step(Agent("b"), "{{ outputs.a }}"))


@pytest.mark.parametrize(
    ("template", "input", "expected"),
    [
        ("{{ input }}", {"é": [1, None]}, '{"é": [1, null]}'),
        ("{{ input | tojson }}", "<a> & b", '"<a> & b"'),
        ("{{ order.items }}", {"order": {"items": [1]}}, "[1]"),
        ("{{ range }} {{ namespace }}", {"range": "1-5", "namespace": "prod"}, "1-5 prod"),
        ("{% for i in range(n) %}{{ i }}{% endfor %}", {"n": 3}, "012"),
        ("{{ a }}{{ b | default('-') }}{% if c is defined %}c{% endif %}", {"a": 1}, "1-"),
        ("{{ input.upper() }}{{ input[0] }}\n", "ab", "ABa\n"),
    ],
)
async def test_values_read_as_text_or_json(template, input, expected):
    assert await rendered(template, input) == expected


async def test_a_typed_input_lends_its_fields():
    contract = {"text": "terms", "party": {"name": "Acme"}}

    assert await rendered("{{ party.name }}: {{ text }}", contract, Contract) == "Acme: terms"


async def test_run_data_is_never_evaluated(fake):
    text = "{{ 7 * 7 }} {% raw %} {# #} {0} %s"
    writer = Agent("writer")
    model = fake(writer, lambda request: text)
    flow = (
        Workflow("w")
        .step(writer, "{{ input }}")
        .step(writer, name="handed_on")
        .step(writer, lambda s: s.previous, name="computed")
        .map(writer, "{{ item }}", over=lambda s: [s.previous], name="mapped")
        .await_human("ok", reason="{{ outputs.writer }}")
    )

    run = await flow.run(text)

    assert [*model.prompts, run.waits[0].reason] == [text] * 5


async def test_a_key_that_an_untyped_input_lacks_is_refused_before_any_call(fake):
    first = Agent("first")
    model = fake(first)

    with pytest.raises(InputError, match="uses 'title'"):
        await Workflow("w").step(first).step(echo, "{{ title }}").run({"text": "hi"})
    assert model.requests == []


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ input.missing }}", "has no attribute 'missing'"),
        ("{{ input.text.title }}", "'title' is a method there"),
        ("{{ input.list.append(1) }}", "unsafe"),
    ],
)
async def test_what_only_the_data_can_show_fails_the_step(template, message):
    with pytest.raises(RunFailed, match=f"at 'echo'.*{message}"):
        await rendered(template, {"text": "hi", "list": []})
