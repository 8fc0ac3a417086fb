"""Any edit that can change an answer changes the fingerprint, and running changes nothing."""

import os
import subprocess
import sys
from importlib import import_module
from types import ModuleType

import pytest

from tenuto import Agent, Budget, Compaction, Model
from tenuto.evals import evaluate
from tenuto.evals.fingerprint import fingerprint
from tenuto.knowledge import KnowledgeBase
from tenuto.testing import FakeEmbedder, call

APP = '''
import functools, logging, os, re, string, threading
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal
from pydantic import BaseModel, Field, field_validator
from tenuto import Agent, Middleware, Model, Workflow, tool

TONES = {"default": "polite"}
GREETING = string.Template("Hello $name")
WORDS = re.compile("[a-z]+")
LOCK, LOG, CALLS = threading.Lock(), logging.getLogger("app"), []

class Size(Enum):
    SMALL = "small"

class Answer(BaseModel):
    """What was found."""
    label: Literal["cat", "dog"] = Field(description="The animal")
    legs: Annotated[int, Field(ge=2)] = 4
    size: Size | None = None

    @field_validator("legs")
    @classmethod
    def even(cls, legs):
        return legs // 2 * 2

@dataclass(frozen=True, slots=True)
class Rates:
    tax: float = 0.2

    def gross(self, net):
        return net * (1 + self.tax)

RATES = Rates(tax=0.25)

@functools.cache
def helper(word):
    return word.upper() if word in {"x", "y", "z"} else GREETING.substitute(name=word)

@tool(approval=lambda word: word == "danger")
def lookup(word: str, limit: int = 3) -> str:
    """Look a word up."""
    with LOCK:
        CALLS.append(word)
    LOG.debug(os.environ.get("USER"))
    return f"{helper(word)} {RATES.gross(limit)} {WORDS.findall(word)}"

class Guard(Middleware):
    def __init__(self, most):
        self.most = most

def tone(key):
    return lambda ctx: "Be " + TONES.get(key, "plain")

child = Agent(
    "child", instructions="Be brief.", description="Helps.", model="local:a", tools=lambda: [parent]
)
parent = Agent(
    "parent",
    instructions=tone("default"),
    model=[Model("openai:gpt-5.5", options={"temperature": 0}), "openai:gpt-5.4"],
    tools=[lookup, child],
    output=Answer,
    middleware=[Guard(7)],
    max_steps=5,
    budget=1.5,
)
flow = (
    Workflow("flow")
    .step(parent, "Sort: {{ input }}")
    .route(lambda s: s[parent].label, {"cat": lambda s: "purr"})
    .step(lambda s: s.previous + "!", name="shout")
)
'''

EDITS = [
    ("polite", "rude"),
    ("Hello $name", "Bye $name"),
    ("[a-z]+", "[a-y]+"),
    ('"small"', '"tiny"'),
    ("What was found.", "What was lost."),
    ('"cat", "dog"', '"cat", "fox"'),
    ("The animal", "The pet"),
    ("ge=2", "ge=1"),
    ("// 2 * 2", "// 2 * 4"),
    ("1 + self.tax", "1 - self.tax"),
    ("tax=0.25", "tax=0.3"),
    ("word.upper()", "word.lower()"),
    ('"z"', '"w"'),
    ("danger", "safe"),
    ("limit: int = 3", "limit: int = 4"),
    ("Look a word up.", "Find a word."),
    ('tone("default")', 'tone("other")'),
    ("Be brief.", "Be long."),
    ("Helps.", "Hinders."),
    ("gpt-5.4", "gpt-5.2"),
    ('"temperature": 0', '"temperature": 1'),
    ("Guard(7)", "Guard(8)"),
    ("max_steps=5", "max_steps=6"),
    ("budget=1.5", "budget=2"),
    ("Sort:", "File:"),
    ("purr", "hiss"),
    ('{"cat":', '{"dog":'),
    ('+ "!"', '+ "?"'),
]


@pytest.fixture
def load(monkeypatch):
    def load(source, name="edited_app"):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec(source, vars(module))
        return module

    return load


@pytest.mark.allow_model_requests
def test_every_edit_changes_it(load):
    original = fingerprint(load(APP).flow)
    assert fingerprint(load(f"# A comment moves every line.\n{APP}").flow) == original
    for old, new in EDITS:
        assert APP.count(old) == 1, old
        assert fingerprint(load(APP.replace(old, new)).flow) != original, old


@pytest.mark.parametrize(
    "use", ["import prompts\ndef say(ctx):\n", "def say(ctx):\n    import prompts\n"]
)
def test_it_follows_code_into_the_users_other_modules(load, use, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    found = set()
    for text in "short", "longer", "short":
        (tmp_path / "prompts.py").write_text(f"SYSTEM = {text!r}")
        found.add(fingerprint(load(f"{use}    return prompts.SYSTEM").say))
        sys.modules.pop("prompts", None)
    assert len(found) == 2


def test_it_reads_an_application_that_is_installed(tmp_path, monkeypatch):
    found = set()
    for number, text in enumerate(["short", "longer", "short"]):
        package = tmp_path / str(number) / "site-packages" / "shop"
        package.mkdir(parents=True)
        (package / "prompts.py").write_text(f"SYSTEM = {text!r}")
        (package / "__init__.py").write_text("from .prompts import *\nsay = lambda ctx: SYSTEM")
        monkeypatch.syspath_prepend(package.parent)
        found.add(fingerprint(import_module("shop").say))
        del sys.modules["shop"], sys.modules["shop.prompts"]
    assert len(found) == 2


async def test_running_does_not_change_it(load, fake):
    app = load(APP)
    fake(app.parent, call("lookup", word="tabby"), {"label": "cat"})
    for _ in range(2):
        assert (await evaluate(app.flow, [("Tom", "purr!")])).models[0].correct == 1
    assert app.CALLS == ["tabby"]


async def test_a_knowledge_base_counts_by_its_settings_and_not_by_its_use():
    base = KnowledgeBase("docs", embedder=FakeEmbedder())
    agent = Agent("reader", tools=[base.as_tool()])
    before = fingerprint(agent)
    await base.search("refunds")
    assert fingerprint(agent) == before
    assert fingerprint(Agent("reader", tools=[base.as_tool(where={"team": "a"})])) != before


def test_it_is_the_same_in_every_process():
    script = f"{APP}\nfrom tenuto.evals.fingerprint import fingerprint\nprint(fingerprint(flow))"
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script],
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        for seed in "12"
    }
    assert len(outputs) == 1


def test_the_options_of_long_jobs_are_part_of_it():
    def versions():
        haiku = "anthropic:claude-haiku-4-5"
        options = [
            {},
            {"max_steps": None},
            {"max_tokens": 4096},
            {"compaction": None},
            {"compaction": Compaction(at=0.5)},
            {"compaction": Compaction(model=Model(haiku))},
            {"compaction": Compaction(model=Model(haiku, context_window=8000))},
            {"budget": Budget(1)},
            {"budget": Budget(1, when_spent="answer")},
        ]
        return [fingerprint(Agent("a", **{"model": haiku, **each})) for each in options]

    assert versions() == versions()
    assert len(set(versions())) == 9
