import json
from decimal import Decimal

import pytest

from tenuto import Price, runs
from tenuto.messages import MAX_MESSAGE_BYTES
from tenuto.testing import call, fail
from tests.cli.app import APP, SignOff
from tests.support.provider_server import MODELS, Say

HOSTILE = "\x1b]0;owned\x07\x1b[2J[bold red]hi[/] [/oops] :smile: \x9b31m\u202e"


def test_the_answer_alone_goes_to_stdout_and_progress_to_stderr(tenuto, fake):
    fake("support", call("clerk", task="Look"), "All done.")
    fake("clerk", "Looked.")

    result = tenuto("run", f"{APP}:support", "Help", "--id", "t1")

    assert (result.code, result.out) == (0, "All done.\n")
    assert '→ clerk {"task": "Look"}\n✓ clerk' in result.err
    assert "Run t1 completed · 3 calls" in result.err


@pytest.mark.parametrize(
    ("name", "args", "stdin", "prompt"),
    [
        ("helper", ["1.10"], "", "1.10"),
        ("helper", ["[urgent] help"], "", "[urgent] help"),
        ("helper", ["-"], "\ufeffcafé\r\n", "café"),
        ("helper", [], "piped\n", "piped"),
        ("greeting", ['{"who": "Ana"}'], "", "Greet Ana"),
    ],
)
def test_input_reaches_the_model_as_it_was_meant(tenuto, fake, name, args, stdin, prompt):
    model = fake("helper", "ok")
    assert tenuto("run", f"{APP}:{name}", *args, stdin=stdin).code == 0
    assert model.prompts == [prompt]


def test_typed_input_and_output_are_json_and_files_are_attached(tenuto, fake, tmp_path):
    (file := tmp_path / "receipt.png").write_bytes(b"\x89PNG\xff")
    checker, helper = fake("checker", SignOff(approved=True)), fake("helper", "ok")

    typed = tenuto("run", f"{APP}:checker", '{"id": 7}', "--attach", f"receipt={file}")
    tenuto("run", f"{APP}:helper", "What is this?", "--attach", file)

    assert typed.json == {"approved": True, "note": ""}
    assert checker.requests[0].messages[0].content[1].data == b"\x89PNG\xff"
    question, picture = helper.requests[0].messages[0].content
    assert (question, picture.media_type) == ("What is this?", "image/png")


@pytest.mark.parametrize(
    ("args", "stdin", "message"),
    [
        (["nowhere:x", "hi"], "", "Cannot import nowhere"),
        ([f"{APP}:nobody", "hi"], "", "It has: helper, clerk"),
        ([f"{APP}:helper"], "", "needs an input"),
        ([f"{APP}:helper", " "], "", "The input is empty"),
        ([f"{APP}:helper"], b"\xff\xfe", "not UTF-8"),
        ([f"{APP}:helper"], "huge", "over the limit"),
        ([f"{APP}:helper", "hi", "--budget", "nan"], "", "number of dollars"),
        ([f"{APP}:helper", "hi", "--budget=-1"], "", "number of dollars"),
        ([f"{APP}:helper", "hi", "--meta", "team"], "", "KEY=VALUE"),
        ([f"{APP}:helper", "hi", "--attach", "gone.pdf"], "", "gone.pdf"),
        ([f"{APP}:checker", "order 7"], "", "JSON object with: id, receipt"),
        ([f"{APP}:checker", "{id: 7}"], "", "not valid JSON"),
        ([f"{APP}:checker", '{"id": "x"}'], "", "id: Input should be a valid integer"),
        ([f"{APP}:checker", '{"id": 1}', "--attach", "a.png"], "", "FIELD=FILE"),
    ],
)
def test_bad_input_gets_one_line_and_starts_no_run(tenuto, args, stdin, message):
    result = tenuto(
        "run", *args, stdin=b"x" * (MAX_MESSAGE_BYTES + 1) if stdin == "huge" else stdin
    )

    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
    assert runs.list_sync() == []


def test_a_budget_stop_names_the_command_that_goes_on_from_it(tenuto, fake):
    model = fake("helper", "Here.", price=Price(input=1, output=100))

    stopped = tenuto("run", f"{APP}:helper", "Hi", "--id", "t1", "--budget", "$0.01")
    assert (stopped.code, model.requests) == (1, [])
    assert f"tenuto top-up t1 --app {APP} 0.40\n" in stopped.err
    assert "keeps the budget" in tenuto("run", f"{APP}:helper", "--id", "t1", "--budget", 1).err

    assert tenuto("retry", "t1", "--app", APP, "--budget", 1).out == "Here.\n"
    assert tenuto("run", f"{APP}:helper", "--id", "t1").out == "Here.\n"
    assert len(model.requests) == 1


def test_a_failure_is_json_too(tenuto, fake):
    fake("helper", fail("Bad key.", retryable=False))
    result = tenuto("run", f"{APP}:helper", "Hi", "--json")
    assert (result.code, result.json["status"], result.json["output"]) == (1, "failed", None)
    assert "Bad key." in result.json["error"]


def test_events_come_as_json_lines(tenuto, fake):
    fake("helper", "One two.")
    lines = tenuto("run", f"{APP}:helper", "Hi", "--events").out.splitlines()
    events = [json.loads(line) for line in lines]
    assert [event["text"] for event in events if event["type"] == "text"] == ["One ", "two."]
    assert (events[-1]["type"], events[-1]["status"]) == ("end", "completed")


def test_a_broken_reply_stays_out_of_the_answer_and_in_the_bill(tenuto, server):
    replies = iter([Say("Half an answer", cut=1), Say("The answer.")])
    server.respond = lambda seen: next(replies)

    result = tenuto("run", f"{APP}:helper", "Hi", "--id", "t1", "--model", MODELS["chat"])

    assert result.out == "The answer.\n"
    assert "of it estimated" in result.err
    assert "estimated" in tenuto("show", "t1", "turn:1", "--attempt", 1).out
    assert Decimal(tenuto("show", "t1", "--json").json["cost"]) >= server.bill > 0


def test_a_result_that_only_looks_secret_prints_as_it_was_saved(tenuto, fake, monkeypatch):
    monkeypatch.setenv("WORDPRESS_DB_PASSWORD", "wordpress")
    said = (
        'prior_authorization="PA-2024-88123" boarding_pass: LH441-23A '
        "Invalid token: token expired. wordpress ftp://anonymous:guest@files"
    )
    fake("helper", lambda request: said)

    assert tenuto("run", f"{APP}:helper", "Read", "--id", "t1").out == f"{said}\n"
    assert tenuto("run", f"{APP}:helper", "Read", "--json").json["output"] == said
    assert said in tenuto("show", "t1").out


def test_an_edit_copied_from_masked_arguments_keeps_their_key(tenuto, fake, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-very-secret-key")
    fake("caller", call("fetch", page=1, key="sk-very-secret-key"), "Done.")
    tenuto("run", f"{APP}:caller", "Go", "--id", "t1")
    shown = tenuto("waits", "--json").json[0]["arguments"]
    assert shown == {"page": 1, "key": "[redacted]"}

    tenuto("approve", "t1", "--arguments", json.dumps(shown | {"page": 2}), "--app", APP)

    assert runs.load_sync("t1").tool_results[0].result == [2, "sk-very-secret-key"]


def test_no_command_lets_text_act_on_the_terminal_or_shows_a_key(tenuto, fake, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-very-secret-key")
    said = f"{HOSTILE} sk-very-secret-key"
    fake("support", call("clerk", task=said), said)
    fake("clerk", call("refund", amount=1), said)

    results = [
        tenuto(*args)
        for args in (
            ["run", f"{APP}:support", said, "--id", "[red]id", "--meta", f"note={said}"],
            ["waits"],
            ["deny", "[red]id", "--reason", said, "--app", APP],
            ["runs"],
            ["show", "[red]id"],
            ["show", "[red]id", "turn:2"],
            ["show", "[red]id", "--json"],
        )
    ]

    assert [result.code for result in results] == [0] * len(results)
    printed = "".join(result.out + result.err for result in results)
    assert not set(printed) & set("\x1b\x07\x9b\u202e")
    assert "very-secret" not in printed
    assert "[bold red]hi[/] [/oops] :smile:" in results[2].out
    assert "[red]id" in results[3].out
    assert results[-1].json["output"] == f"{HOSTILE} [redacted]"
