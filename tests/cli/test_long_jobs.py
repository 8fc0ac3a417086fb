"""Top-ups, `--when-spent`, and how compactions and lowered limits are shown."""

import re
import shlex
import sys
from types import ModuleType

import pytest

from tenuto import Agent, Budget, budgets, configure, runs
from tests.support.long_jobs import SUMMARY, read, reader, writer


@pytest.fixture
def app(monkeypatch):
    module = ModuleType("jobs")
    monkeypatch.setitem(sys.modules, "jobs", module)
    configure(app="jobs")
    module.writer = writer()
    return module


def suggested(text):
    return shlex.split(re.search(r"tenuto (top-up .*)", text)[1])


@pytest.mark.both_databases
@pytest.mark.parametrize(("when_spent", "code"), [("wait", 0), ("fail", 1)])
def test_the_suggested_top_up_lets_the_run_go_on(tenuto, app, when_spent, code):
    stopped = tenuto(
        "run", "jobs:writer", "Hi", "--id", "t1", "--budget", 0.01, "--when-spent", when_spent
    )
    command = suggested(stopped.err)
    assert (stopped.code, command[-1]) == (code, "0.09")
    assert suggested(tenuto("show", "t1").out)[-1] == "0.09"

    assert tenuto(*command, "--by", "ana").out == "word \n"

    shown = tenuto("show", "t1").out
    assert "Budget $0.10, with $0.09 topped up" in shown
    assert "→ $0.09 added by ana" in shown
    assert tenuto("runs", "--json").json[0]["calls"] == 1


def test_a_top_up_that_cannot_help_is_refused(tenuto, app):
    tenuto("run", "jobs:writer", "Hi", "--id", "t1", "--max-calls", 0, "--when-spent", "wait")
    assert "budget" in tenuto("waits").out
    assert suggested(tenuto("waits", "t1").out)[-3:] == ["0", "--calls", "N"]
    for given, why in [("1", "Add calls"), ("0", "adds some"), ("lots", "number of dollars")]:
        refused = tenuto("top-up", "t1", given)
        assert (refused.code, why in refused.err) == (1, True)

    assert tenuto("top-up", "t1", 0, "--calls", 1, "--json").json["status"] == "completed"
    assert "needs no more money" in tenuto("top-up", "t1", "$1").err


def test_a_new_figure_keeps_what_happens_at_the_budget(tenuto, app):
    app.patient = writer("patient", budget=Budget(1, when_spent="wait"))

    def status(*arguments):
        return tenuto(*arguments, "--json").json["status"]

    assert status("run", "jobs:patient", "Hi", "--id", "t1", "--budget", 0.01) == "waiting"
    assert status("retry", "t1", "--budget", 0.02, "--max-calls", 5) == "waiting"
    assert "Give one with --budget" in tenuto("retry", "t1", "--when-spent", "fail").err
    assert status("retry", "t1", "--budget", 0.02, "--when-spent", "fail") == "failed"


def test_a_shared_budget_is_topped_up_or_unfrozen_for_those_that_wait(tenuto, app):
    run = app.writer.run_sync("Hi", budget=Budget(0.01, name="a b", per="day", when_spent="wait"))
    assert "Or it tries again at" in tenuto("waits", run.id).out

    assert "$1.01" in tenuto("budgets", "top-up", "a b", "$1", "--by", "ana").out
    assert run.refresh_sync().answers[0].by == "ana"
    budgets.freeze_sync("a b")
    assert "tenuto budgets unfreeze 'a b'" in tenuto("retry", run.id).err
    budgets.unfreeze_sync("a b")
    assert tenuto("retry", run.id).out == "word \n"
    assert tenuto("budgets", "top-up", "typo", 1).code == 1


@pytest.mark.parametrize(
    ("typed", "status"),
    [("yes", "completed"), ("5\nadd lots\nadd $1", "completed"), ("no", "cancelled")],
)
def test_a_chat_asks_for_a_top_up(tenuto, app, typed, status):
    options = "--budget", 0.01, "--when-spent", "wait"
    result = tenuto("chat", "jobs:writer", *options, stdin=f"Hi\n{typed}\n")
    assert "yes, to add $0.09" in result.err
    assert [run.status for run in runs.list_sync()] == [status]
    assert ("word" in result.out) == (status == "completed")


def test_a_lowered_limit_and_the_reply_that_it_cut_are_shown(tenuto, app):
    app.long = writer("long", words=600)
    stopped = tenuto("run", "jobs:long", "Hi", "--id", "t1", "--budget", 0.05)
    assert "cut short" in stopped.err
    tenuto(*suggested(stopped.err))

    assert re.search(r"Cut off at 500 tokens.* max_tokens 500 of 1,000", tenuto("show", "t1").out)
    assert "Reply, cut off\nword word" in tenuto("show", "t1", "turn:1", "--attempt", 1).out


def test_a_last_call_is_shown(tenuto, app):
    result = tenuto("run", "jobs:writer", "Hi", "--budget", 0.11, "--when-spent", "answer")
    shown = tenuto("show", runs.list_sync()[0].id).out
    for text in result.err, shown:
        assert "writer was made to answer as its budget ran out" in text
    assert "last call" in shown


def test_compactions_say_what_they_did(tenuto, app):
    app.brief, app.wordy = reader(notes=1, name="brief"), reader(notes=300, name="wordy")

    assert "compaction: cleared old results" in tenuto("run", "jobs:brief", "Go", "--id", "b").err
    assert re.search(r"→ clears results up to turn \d+, to fit the window", tenuto("show", "b").out)

    progress = tenuto("run", "jobs:wordy", "Go", "--id", "w").err
    assert "compaction: summarised older turns for $0.00" in progress
    line = re.search(
        r"(compaction:\d+) → summarises the history .* \$0\.00", tenuto("show", "w").out
    )
    assert f"Summary\n{SUMMARY}" in tenuto("show", "w", line[1]).out


def test_an_estimate_that_only_dollars_limit_fails_max_calls(tenuto, app):
    app.open = Agent("open", model="anthropic:claude-haiku-4-5", tools=[read], max_steps=None)
    assert tenuto("estimate", "jobs:open", "--max-calls", 250).code == 0

    options = "--budget", 9, "--when-spent", "answer", "--max-calls", 250
    result = tenuto("estimate", "jobs:open", *options)

    assert "kept back for last answers" in result.out
    assert (result.code, "Only dollars limit its calls" in result.err) == (1, True)
    assert (tenuto("check", "jobs:open").code, tenuto("graph", "jobs:open").code) == (0, 0)
