import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tenuto import runs
from tenuto.demo import TINY_MODEL
from tests.support.cli import spawned, tenuto, wait_while_alive
from tests.support.hub import CHAT_MODEL, skip_without
from tests.support.provider_server import MODELS, Reject, Say

HOSTED = MODELS["chat"]


def respond(seen):
    fields = (seen.output_schema or {}).get("properties", {})
    if "category" in fields:
        complexity = "simple" if "easy" in seen.prompt else "complex"
        return Say(output={"category": "billing", "complexity": complexity})
    if "score" in fields:
        is_good = "Revised." in seen.prompt
        return Say(output={"feedback": "Say more.", "score": 5, "approved": is_good})
    return "Revised." if "Say more." in seen.prompt else "First draft."


@pytest.fixture
def tickets(tmp_path, server):
    server.respond = respond
    (file := tmp_path / "tickets.csv").write_text("Id;Text\n1;easy one\n2;hard two\n3;easy three\n")
    return ["demo", "--tickets", file, "--model", HOSTED]


@pytest.mark.timeout(900)
def test_the_tiny_model_answers_and_no_hosted_one_is_asked(server):
    skip_without(CHAT_MODEL)
    # On a busy machine, the model's threads spend their time waiting for each other.
    env = {**os.environ, "TENUTO_MODEL": HOSTED, "RAYON_NUM_THREADS": "1"}
    with spawned("demo", env=env) as process:
        out, err = process.communicate()

    assert process.returncode == 0, err
    run = runs.load_sync(runs.list_sync()[0].id)
    assert run.output["draft"].strip() in out
    assert "decision:1 → " + run.outputs["classify"]["category"] in out
    assert "--model selects a capable one" in err
    assert {node.model for node in run.snapshot.tree.below()} == {None, TINY_MODEL}
    assert server.requests == []


@pytest.mark.parametrize(
    ("ticket", "reply", "calls"), [("easy", "First draft.", 2), ("hard", "Revised.", 5)]
)
def test_only_a_complex_ticket_is_reviewed_and_revised(server, ticket, reply, calls):
    server.respond = respond
    result = tenuto("demo", ticket, "--model", HOSTED)
    assert f"\n{reply}\n" in result.out
    assert len(server.requests) == calls
    writers = {seen.instructions for seen in server.requests if not seen.output_schema}
    assert writers == {"You are a helpful billing support assistant."}


def test_a_killed_batch_repeats_only_the_call_in_flight(server, tickets):
    server.respond = lambda seen: Say("…", hang=1) if len(server.requests) == 6 else respond(seen)
    with spawned(*tickets, env={**os.environ, "TENUTO_LEASE_SECONDS": "1"}) as process:
        wait_while_alive(process, lambda: len(server.requests) == 6)

    result = tenuto(*tickets)

    sent = [(seen.instructions, seen.prompt) for seen in server.requests]
    assert (result.code, len(sent), len(set(sent))) == (0, 10, 9)
    assert sent[5] == sent[6]
    assert "Answered 3 of 3" in result.err


def test_one_budget_covers_the_batch_and_a_larger_one_finishes_it(server, tickets):
    assert tenuto(*tickets, "--budget", 0).code == 1
    assert server.requests == []
    server.respond = lambda seen: (
        Say("Long.", output_tokens=2000) if seen.output_schema is None else respond(seen)
    )
    tenuto(*tickets, "--limit", 1)
    cap = server.bill * 3 / 2

    stopped = tenuto(*tickets, "--budget", cap)
    assert "Stopped at ticket 2" in stopped.err
    assert server.bill <= cap

    assert tenuto(*tickets, "--budget", 1).code == 0
    assert sum(run.cost for run in runs.list_sync()) == server.bill


def test_a_bad_ticket_does_not_end_the_batch(server, tickets):
    tickets[2].write_text("id,text\n1,\n2,cursed\n3,easy\n")
    server.respond = lambda seen: Reject(400) if "cursed" in seen.prompt else respond(seen)

    result = tenuto(*tickets)

    assert result.code == 1
    for said in "Line 2 of", "is empty", "Line 3 of", "Answered 1 of 3":
        assert said in result.err


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    root = Path(__file__).parents[2]
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=root, check=True, capture_output=True)

    files = (path for path in (root / "src/tenuto").rglob("*") if path.is_file())
    expected = {f.relative_to(root / "src").as_posix() for f in files if f.suffix != ".pyc"}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected - set(wheel.namelist()) == set()
    assert "tenuto/py.typed" in expected


def test_a_ticket_may_wait_for_a_top_up(tickets):
    options = "--budget", 0, "--when-spent", "wait"
    assert "tenuto top-up" in tenuto("demo", "--model", HOSTED, *options).out
    stopped = tenuto(*tickets, *options)
    assert "Ticket 1 waits" in stopped.err
    tenuto("top-up", runs.list_sync()[0].id, 1)
    assert "Answered 3 of 3" in tenuto(*tickets, *options).err
