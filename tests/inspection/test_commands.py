"""`tenuto estimate`, `check` and `graph`, on the examples."""

import json
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from tenuto import configure
from tenuto.cli import main

pytestmark = pytest.mark.sqlite_only

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def tenuto(monkeypatch, capsys):
    """Gives whether the command succeeded, its output, and its complaints."""
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.delenv("TENUTO_APP", raising=False)
    configure(model="anthropic:claude-haiku-4-5")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["tenuto", *line.split()])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capsys.readouterr()
        return not end.value.code, out, f"{err}{end.value.code}"

    yield command
    for file in EXAMPLES.glob("*.py"):
        sys.modules.pop(file.stem, None)


def test_estimate_fails_only_past_its_limits(tenuto):
    command = "estimate orchestrator:planner --input-tokens 100"
    worst = json.loads(tenuto(f"{command} --json")[1])
    usd = Decimal(worst["usd"])
    assert worst["calls"] == 4 + 3 * 2 * 3

    passed, out, _ = tenuto(f"{command} --max-usd {usd} --max-calls 22")
    assert passed
    assert out.startswith("planner: at worst 22 model calls and $")
    assert "at most 100 tokens" in out

    for limit in f"--max-usd {usd - Decimal('0.000001')}", "--max-calls 21", "--max-usd 0":
        passed, failed_out, err = tenuto(f"{command} {limit}")
        assert (passed, failed_out) == (False, out)
        assert f"is over {limit.split()[0]}" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("estimate debate:decision --max-usd nan", "--max-usd must be a number of dollars"),
        ("estimate debate:decision --model openai:my-finetune", "No price is known"),
        ("graph debate:nothing", "no agent or workflow 'nothing'"),
        ("check debate:nothing", "no agent or workflow 'nothing'"),
        ("check", "Nothing to check"),
        ("check json", "json has no agent or workflow"),
    ],
)
def test_bad_input_fails_with_its_cause(tenuto, line, cause):
    passed, out, err = tenuto(line)
    assert (passed, out) == (False, "")
    assert cause in err


def test_check_fails_on_findings_that_are_not_ignored(tenuto):
    assert tenuto("check orchestrator.py debate:decision")[:2] == (True, "")
    passed, out, _ = tenuto("check --app runaway --app orchestrator")
    assert not passed
    assert "alphonse -> gaston -> alphonse" in out
    assert [each["code"] for each in json.loads(tenuto("check runaway --json")[1])] == ["cycle"]
    assert tenuto("check runaway --ignore cycle")[:2] == (True, "")


def test_check_examines_only_the_definition_that_is_named(tenuto, tmp_path):
    file = tmp_path / "mixed_agents.py"
    file.write_text("from runaway import alphonse\nfrom orchestrator import planner\n")
    assert tenuto(f"check {file}:planner")[:2] == (True, "")
    assert "[cycle]" in tenuto(f"check {file}")[1]


def test_dollars_may_have_their_sign(tenuto):
    _, out, err = tenuto("estimate debate:decision --budget $2 --max-usd $0.01 --json")
    assert Decimal(json.loads(out)["budget_usd"]) == 2
    assert "is over --max-usd $0.01" in err


def test_graph_prints_only_the_diagram(tenuto):
    assert tenuto("graph runaway:alphonse")[:2] == (
        True,
        'flowchart TD\n  n1(["alphonse"])\n  n2(["gaston"])\n  n1 -.-> n2\n  n2 -.-> n1\n',
    )
