"""Every example runs as a script, with its model from TENUTO_MODEL alone."""

import io
import runpy
from pathlib import Path

import pytest

from tenuto import configure, runs
from tenuto.inspection import check
from tenuto.runtime.definition import Definition
from tests.support import generic
from tests.support.provider_server import MODELS

pytestmark = pytest.mark.sqlite_only

EXAMPLES = Path(__file__).parents[1] / "examples"
EXPECTED = {
    "chaining": (3, "plausible answer"),
    "classify_tickets": (1, "card_arrival"),
    "contract_sign_off": (3, "Signed and filed."),
    "debate": (3, "Verdict: example"),
    "evaluator_loop": (2, "Draft 1 scored 1"),
    "orchestrator": (6, "It took 6 calls"),
    "parallel_review": (4, "plausible answer"),
    "routing": (3, "Sent to: billing"),
    "runaway": (6, "Stopped after 6 calls"),
}


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.py")), ids=lambda file: file.stem)
def test_an_example_runs_within_its_estimate(file, server, monkeypatch, capsys):
    monkeypatch.setenv("TENUTO_MODEL", MODELS["anthropic"])
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    configure()
    server.respond = generic.respond

    names = runpy.run_path(str(file), run_name="__main__")

    calls, printed = EXPECTED[file.stem]
    assert printed in capsys.readouterr().out
    assert len(server.requests) == calls
    [run] = runs.list_sync()
    [root] = (d for d in names.values() if isinstance(d, Definition) and d.name == run.name)
    worst = root.estimate()
    assert (worst.unseen, worst.calls >= calls, worst.usd >= server.bill) == ((), True, True)
    assert [finding.code for finding in check(root)] == (
        ["cycle"] if "runaway" in file.name else []
    )
