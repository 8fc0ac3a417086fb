import pytest

from tenuto import Price, runs
from tenuto.testing import call, fail
from tests.cli.app import APP, paid


def test_a_conversation_remembers_and_can_be_reopened(tenuto, fake):
    model = fake("helper", "Hello Ana.", "You are Ana.", "Still Ana.")

    first = tenuto("chat", f"{APP}:helper", "--conversation", "c", stdin="I am Ana\n\nWho am I?\n")
    tenuto("chat", f"{APP}:helper", "--conversation", "c", stdin="And now?\n/exit\nUnread\n")

    assert (first.code, first.out) == (0, "Hello Ana.\nYou are Ana.\n")
    assert [message.text for message in model.requests[-1].messages[::2]] == [
        "I am Ana",
        "Who am I?",
        "And now?",
    ]


@pytest.mark.parametrize(
    ("typed", "amounts", "heard"),
    [
        ("y", [5], "paid 5"),
        ("\nyes but only 2\nno Too much", [], "Too much"),
        ('edit {"amount": "x"}\nedit null\nedit {"amount": 2}', [2], "paid 2"),
    ],
)
def test_approvals_are_asked_for_until_the_answer_is_clear(tenuto, fake, typed, amounts, heard):
    paid.clear()
    fake("support", call("clerk", task="Pay"), "Done.")
    clerk = fake("clerk", call("refund", amount=5), "Answered.")

    result = tenuto("chat", f"{APP}:support", stdin=f"Refund me\n{typed}\n")

    assert (result.out, paid) == ("Done.\n", amounts)
    assert 'refund {"amount": 5}' in result.err
    assert heard in str(clerk.tool_results[0].content)


def test_an_approval_left_open_is_asked_for_on_return(tenuto, fake):
    paid.clear()
    fake("clerk", call("refund", amount=5), "Paid.")
    tenuto("chat", f"{APP}:clerk", "--conversation", "c", stdin="Refund me\n")
    assert (len(runs.waits_sync()), paid) == (1, [])
    assert tenuto("chat", f"{APP}:clerk", "--conversation", "c", stdin="y\n").out == "Paid.\n"


def test_a_failed_message_does_not_end_the_chat(tenuto, fake):
    fake("helper", fail("No.", retryable=False), "Fine.")
    result = tenuto("chat", f"{APP}:helper", stdin="One\nTwo\n")
    assert (result.code, result.out) == (1, "Fine.\n")


def test_the_budget_covers_the_whole_conversation(tenuto, fake):
    fake("helper", lambda request: "word " * 4000, price=Price(input=0, output=100))
    result = tenuto("chat", f"{APP}:helper", "--budget", 1, stdin="a\nb\nc\nd\n")
    assert [run.status for run in runs.list_sync()] == ["failed"] * 2 + ["completed"] * 2
    assert result.code == 1


def test_a_workflow_holds_a_chat(tenuto, fake, tmp_path, monkeypatch):
    source = 'from tenuto import *\nflow = Workflow("flow").step(Agent("a")).step(Agent("b"))'
    (tmp_path / "chatty.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fake("a", "Notes.", "More.")
    fake("b", lambda request: f"Seen {len(request.messages)}.")
    assert tenuto("chat", "chatty:flow", stdin="One\nTwo\n").out == "Seen 1.\nSeen 3.\n"
