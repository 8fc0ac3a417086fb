import pytest

from tenuto import runs
from tenuto.settings import configure
from tenuto.testing import call
from tests.cli.app import APP, clerk, paid


@pytest.fixture
def waiting(tenuto, fake):
    paid.clear()
    fake("support", call("clerk", task="Pay 5"), "Done.")
    model = fake("clerk", call("refund", amount=5), "Answered.")
    result = tenuto("run", f"{APP}:support", "Refund me", "--id", "t1")
    assert (result.code, result.out) == (0, "")
    assert f"tenuto approve t1 --app {APP}" in result.err
    return model


def test_with_the_app_an_approval_continues_on_the_spot(tenuto, waiting):
    (wait,) = tenuto("waits", "--json").json
    assert 'refund {"amount": 5}' in tenuto("waits").out
    assert f"tenuto deny t1 --wait {wait['id']}" in tenuto("waits", "t1").out

    result = tenuto("approve", "t1", "--wait", wait["id"], "--app", APP, "--by", "ana")

    assert (result.code, result.out, paid) == (0, "Done.\n", [5])
    assert "paying" in result.err
    assert runs.load_sync("t1").answers[0].by == "ana"
    assert tenuto("approve", "t1", "--app", APP).code == 1
    assert tenuto("waits", "--json").json == []


def test_without_the_app_an_answer_is_saved_and_the_command_says_so(tenuto, waiting):
    result = tenuto("approve", "t1", "--arguments", '{"amount": 3}')
    assert (result.code, paid) == (0, [])
    assert "Saved. Run t1 cannot go on without its code" in result.err

    configure(app=APP)
    assert (tenuto("retry", "t1").out, paid) == ("Done.\n", [3])


def test_the_model_hears_why_it_was_denied(tenuto, waiting):
    assert tenuto("deny", "t1", "--reason", "Too much.", "--app", f"{APP}:support").code == 0
    assert "Too much." in waiting.tool_results[0].content
    assert paid == []


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["approve", "t1", "--arguments", "null"], "must be a JSON object"),
        (["approve", "t1", "--arguments", '{"amount": "lots"}', "--app", APP], "amount"),
        (["approve", "t1", "--wait", "other"], "no wait 'other'"),
        (["approve", "t1", "--app", "json"], "which is not in json"),
        (["rerun", "t1"], "needs approve or deny"),
        (["approve", "t2"], "t2"),
    ],
)
def test_a_refused_answer_leaves_the_run_as_it_was(tenuto, waiting, args, message):
    result = tenuto(*args)
    assert result.code == 1
    assert message in result.err
    assert (runs.load_sync("t1").status, paid) == ("waiting", [])


def test_a_cancelled_run_takes_no_answer(tenuto, waiting):
    assert tenuto("cancel", "t1", "--json").json["status"] == "cancelled"
    assert (tenuto("approve", "t1", "--app", APP).code, paid) == (1, [])
    assert tenuto("run", f"{APP}:support", "--id", "t1").code == 1


def test_questions_and_events(tenuto):
    tenuto("run", f"{APP}:contract", "plain", "--id", "t1")

    assert "Saved." in tenuto("send", "t1", "payment.confirmed", 10).err
    assert "approved" in tenuto("resume", "t1", "{}", "--app", APP).err
    assert "not valid JSON" in tenuto("resume", "t1", "{approved: true}", "--app", APP).err
    assert "Waiting: reference" in tenuto("resume", "t1", '{"approved": true}', "--app", APP).err
    assert tenuto("resume", "t1", "42", "--app", APP).json == ["42", 10]


def test_a_run_that_needs_deps_is_saved_and_not_run_without_them(tenuto, fake):
    paid.clear()
    fake("clerk", call("refund", amount=5))
    clerk.run_sync("Pay", id="t1", deps=object())
    assert "without its deps" in tenuto("approve", "t1", "--app", APP).err
    assert (runs.load_sync("t1").status, paid) == ("queued", [])


def test_an_answer_also_serves_the_message_in_line_behind_it(tenuto, fake):
    fake("clerk", call("refund", amount=5), "Paid.", "Welcome.")
    clerk.run_sync("Pay", id="t1", conversation="c")
    clerk.run_sync("Thanks", id="t2", conversation="c")
    assert tenuto("approve", "t1", "--app", APP).out == "Paid.\n"
    assert runs.load_sync("t2").output == "Welcome."
