import html
import re

import pytest

from tenuto import Agent, Review, Ruling, Workflow, tool
from tenuto.inspection import mermaid

pytestmark = pytest.mark.sqlite_only


def arrows(definition):
    """The diagram's arrows, with titles in the place of ids."""
    text = mermaid(definition)
    titles = dict(re.findall(r'(n\d+)[\[({/]+"(.*)"', text))
    found = re.findall(r'(n\d+) (\S+?>)(?:\|"(.*)"\|)? (n\d+)', text)
    return {" ".join(filter(None, [titles[a], to, why, titles[b]])) for a, to, why, b in found}


def test_agents_point_to_their_tools_and_a_cycle_is_drawn_once():
    pay = tool(name="pay", approval=True)(lambda: "paid")
    boss = Agent("boss", tools=lambda: [clerk])
    clerk = Agent("clerk", tools=[pay, boss])

    assert arrows(boss) == {"boss -.-> clerk", "clerk -.-> approval pay", "clerk -.-> boss"}
    assert mermaid(boss).count('"boss"') == 1


def test_every_kind_of_step_is_drawn_in_order():
    a, b, c, d, e, f, g, h = map(Agent, "abcdefgh")
    flow = (
        Workflow("flow")
        .parallel(a, b)
        .route(lambda s: 1, {1: c}, default=Workflow("inner").step(h))
        .when(lambda s: True, then=d)
        .map(e, max_items=4, name="all")
        .evaluate(f, evaluator=Agent("critic", output=Review))
        .debate([g, h], judge=Agent("judge", output=Ruling))
        .sleep(1)
        .await_event("paid")
        .await_human("sign")
    )

    assert arrows(flow) == {
        *("parallel --> a", "parallel --> b", "a --> route", "b --> route"),
        *("route --> 1 c", "route --> otherwise inner", "inner -.-> inner"),
        *("c --> when", "inner --> when", "when --> yes d", "when --> no all", "d --> all"),
        *("all --> each of up to 4 e", "e --> f", "f --> critic"),
        "critic --> evaluate, good enough?",
        "evaluate, good enough? --> no, up to 3 drafts f",
        "evaluate, good enough? --> yes g",
        *("g --> h", "h --> judge", "judge --> debate, settled?"),
        *("debate, settled? --> no, up to 3 rounds g", "debate, settled? --> yes sleep"),
        "sleep --> paid, waits for paid",
        "paid, waits for paid --> sign, waits for a person",
    }


def test_a_label_stays_text():
    label = '"] --> x <b>`é` #35; %%{init}%% | \x1b'
    text = mermaid(Workflow("end").route(lambda s: 1, {label: Agent("end")}, label=f"{label}\nend"))

    assert not set("<`%\x1b") & set(text)
    labels = [html.unescape(each.replace("#", "&#")) for each in re.findall(r'"(.*?)"', text)]
    assert [each.split() for each in labels].count(label[:-1].split()) == 1
    assert len(text.splitlines()) == 6
