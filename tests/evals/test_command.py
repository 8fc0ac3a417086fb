import csv
import json
import sys
from pathlib import Path

import pytest

from tests.support import generic
from tests.support.cli import tenuto

APP = """
from typing import Literal
from tenuto import Agent
from tenuto.testing import FakeModel, call

echo = FakeModel(lambda request: request.messages[0].text.split()[0])
sorter = Agent("sorter", model=echo)
typed = Agent("typed", output=Literal["cat", "dog"], max_tokens=100)
boss = Agent("boss", model=FakeModel(lambda _: call("cat", task="Go.")), tools=[Agent("cat")])
judge = Agent("judge", model=FakeModel(lambda _: True), output=bool)

def is_cat(output):
    print("Checking.")
    return output == "cat"
"""
CLEAN = "input,expected\ncat one,cat\ndog two,dog\ndog three,cat\ncat four,cat\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("pets.py").write_text(APP)
    Path("cases.csv").write_text(CLEAN)
    yield
    sys.modules.pop("pets", None)


def test_the_report_has_metrics_a_matrix_and_failures_that_lead_to_their_runs():
    result = tenuto("eval", "pets:sorter", "cases.csv")
    lines = [" ".join(line.split()) for line in result.out.splitlines()]

    assert (result.code, result.err) == (0, "")
    for line in (
        *("Accuracy 75.0%", "95% interval 30.1% to 95.4%", "cat 1.000 0.667 0.800 3"),
        *("1 cat 2 1", "2 dog 0 1", "Case 3: dog three", "expected cat, got dog"),
    ):
        assert line in lines
    [command] = [line.split() for line in lines if line.startswith("tenuto show")]
    assert tenuto(*command[1:]).code == 0
    linked = tenuto("eval", "pets:sorter", "cases.csv", "--ui", "http://127.0.0.1:9000/")
    assert f"http://127.0.0.1:9000/run?id={command[2]}" in linked.out


@pytest.mark.parametrize(("least", "code"), [("0.75", 0), ("75%", 0), ("76%", 1)])
def test_min_accuracy_gates(least, code):
    result = tenuto("eval", "pets:sorter", "cases.csv", "--min-accuracy", least)
    assert (result.code, "has 3 of 4 right" in result.err) == (code, bool(code))


@pytest.mark.parametrize(
    ("arguments", "correct"),
    [
        (["pets:boss", "--route"], 3),
        (["pets:sorter", "--judge", "pets:is_cat"], 2),
        (["pets:sorter", "--judge", "pets:judge"], 4),
    ],
)
def test_each_way_of_scoring(arguments, correct):
    result = tenuto("eval", *arguments, "cases.csv", "--json")
    assert result.json["models"][0]["correct"] == correct


def test_files_as_people_save_them_are_the_same_eval():
    clean = tenuto("eval", "pets:sorter", "cases.csv", "--json").json
    saved = "Pets;\n\n" + CLEAN.replace(",", ";").replace("input;expected", "Text;Kind") + ";\n"
    Path("excel.csv").write_text(saved, "utf-8-sig", newline="\r\n")
    rows = ({"text": r["input"], "kind": r["expected"]} for r in csv.DictReader(CLEAN.splitlines()))
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for file in "excel.csv", "cases.jsonl":
        options = "--input", "text", "--expected", "kind", "--json"
        found = tenuto("eval", "pets:sorter", file, *options).json
        assert (found["id"], found["models"]) == (clean["id"], clean["models"])


def test_hosted_models_are_compared_under_a_budget_that_can_be_raised(server):
    cheap, dear = "openai-chat:gpt-5.4-mini", "openai-chat:gpt-5.5"
    command = "eval", "pets:typed", "cases.csv", "--model", dear, "--model", cheap
    server.respond = generic.respond

    stopped = tenuto(*command, "--budget", "0")
    assert (stopped.code, server.requests) == (1, [])
    assert "8 runs to go" in stopped.err

    result = tenuto(*command, "--budget", "1")
    assert f"Cheapest within 2 points of the best (75.0%): {cheap}" in result.out
    assert (result.code, len(server.requests)) == (0, 8)


def test_text_stays_text_in_the_terminal_and_the_export():
    Path("cases.csv").write_text("input,expected\n=1+1 \x1b[2J,[red]caf\u00e9\n")
    result = tenuto("eval", "pets:sorter", "cases.csv", "--csv", "results.csv")
    assert "\x1b" not in result.out
    assert "expected [red]caf\u00e9, got =1+1" in result.out
    [row] = csv.DictReader(Path("results.csv").read_text("utf-8-sig").splitlines())
    assert (row["predicted"], row["expected"]) == ("'=1+1", "[red]caf\u00e9")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--min-accuracy", "90"], "0.9 or 90%"),
        (["--margin", "nan"], "0.9 or 90%"),
        (["--route", "--field", "a"], "only one of"),
        (["--step", "a"], "go with --route"),
        (["--csv", "cases.csv"], "overwrite the cases"),
        (["--csv", "missing/out.csv"], "no folder"),
        (["--expected", "kind"], "no column 'kind'"),
        (["--judge", "is_cat"], "MODULE:NAME"),
    ],
)
def test_mistakes_get_a_message(options, message):
    result = tenuto("eval", "pets:sorter", "cases.csv", *options)
    assert result.code != 0
    assert message in result.err
    assert Path("cases.csv").read_text() == CLEAN
