import pytest

from tenuto import Agent, Budget, BudgetExceeded, Price, RunFailed, Workflow, runs
from tenuto.testing import FakeModel
from tests.support.provider_server import MODELS, Reject, Say

TEAM = Budget(2, name="team[bold]", per="day")


@pytest.fixture
def agent():
    return Agent("support", model=FakeModel(lambda _: "Hello.", price=Price(input=100, output=100)))


def test_budgets_shows_raises_and_freezes(tenuto, agent):
    assert "No shared budgets yet" in tenuto("budgets").err
    run = agent.run_sync("Hi", budget=TEAM)

    assert "$2.00" in tenuto("budgets").out
    assert "$9.00" in tenuto("budgets", "raise", TEAM.name, "$9").out
    assert "frozen" in tenuto("budgets", "freeze", TEAM.name).out
    with pytest.raises(BudgetExceeded, match="frozen"):
        agent.run_sync("Hi", budget=TEAM)
    tenuto("budgets", "unfreeze", TEAM.name)
    tenuto("budgets", "reset", TEAM.name)

    [shown] = tenuto("budgets", "--json").json
    assert (shown["name"], shown["cap"], shown["frozen"]) == (TEAM.name, "2", False)
    assert (shown["spent"], shown["held"]) == (str(run.cost), "0")
    assert tenuto("budgets", "freeze", "typo").code == 1


def test_a_customer_is_set_up_billed_and_erased(tenuto, agent):
    assert tenuto("budgets", "raise", "acme", "3").code == 1
    assert "not used yet" in tenuto("budgets", "set", "acme", "3").out
    monthly = Budget(1, name="acme", per="month")
    cost = agent.run_sync("Hi", budget=monthly, metadata={"tenant": 42}).cost
    agent.run_sync("Hi", budget=monthly, metadata={"tenant": "42"})
    other = agent.run_sync("Hi")

    lines = tenuto("costs", "--by", "metadata.tenant", "--until", "0s").out.splitlines()
    assert [line.split()[0] for line in lines[-3:]] == ["42", "(none)", "Total"]
    [total] = tenuto("costs", "--meta", "tenant=42", "--json").json
    assert (total["cost"], total["calls"]) == (str(2 * cost), 2)
    assert tenuto("costs", "--meta", "tenant=42", "--until", "2d", "--json").json == []
    assert tenuto("costs", "--by", "tenant").code == 1

    assert "Say which runs" in tenuto("delete").err
    assert tenuto("delete", "--meta", "tenant=42", "--dry-run").out == "Would delete 2 runs.\n"
    assert tenuto("delete", "--meta", "tenant=42").out == "Deleted 2 runs.\n"
    assert [tenuto("delete", other.id).code for _ in range(2)] == [0, 1]
    assert [tenuto("budgets", "delete", "acme").code for _ in range(2)] == [0, 1]
    assert tenuto("costs", "--json").json[0]["calls"] == 3


def test_waits_are_filtered(tenuto):
    flow = Workflow("flow").await_event("ok")
    wanted = flow.run_sync(metadata={"tenant": 42})
    flow.run_sync(metadata={"tenant": 7})

    found = tenuto("waits", "--meta", "tenant=42", "--since", "1h", "--json").json
    assert [wait["run_id"] for wait in found] == [wanted.id]
    assert tenuto("waits", "--until", "1h", "--json").json == []
    assert tenuto("waits", wanted.id, "--meta", "tenant=7").code == 1


def test_costs_outlive_pruning(tenuto, agent):
    cost = agent.run_sync("Hi").cost + agent.run_sync("Hi").cost

    assert tenuto("prune", "--older-than", "1d").out == "Deleted 0 runs.\n"
    assert tenuto("prune", "--older-than", "0s", "--dry-run").out == "Would delete 2 runs.\n"
    assert tenuto("prune", "--older-than", "0s").out == "Deleted 2 runs.\n"

    assert runs.list_sync() == []
    [total] = tenuto("costs", "--by", "agent", "--since", "2d", "--json").json
    assert (total["label"], total["cost"], total["calls"]) == ("support", str(cost), 2)
    assert tenuto("costs").out.splitlines()[-1].split()[:2] == ["Total", f"${cost}"]
    assert tenuto("prune", "--older-than", "soon").code == 1


def test_settle_replaces_estimates_and_says_who_did(tenuto, server):
    server.respond = lambda seen: Reject(504)
    with pytest.raises(RunFailed):
        Agent("a", model=MODELS["chat"]).run_sync("Hi", budget=TEAM)
    assert "No estimates have been settled" in tenuto("budgets", "settlements").err
    assert "is more than" in tenuto("budgets", "settle", TEAM.name, "1").err
    assert tenuto("budgets", "settle", TEAM.name, "0", "--until", "2020-01-01").code == 1

    assert "[b]ana" in tenuto("budgets", "settle", TEAM.name, "$0.001", "--by", "[b]ana").out

    [shown], [done] = (
        tenuto("budgets", "--json").json,
        tenuto("budgets", "settlements", "--json").json,
    )
    assert (shown["spent"], shown["estimated"]) == ("0.001", "0")
    assert (done["by"], done["calls"], done["cost"]) == ("[b]ana", 3, "0.001")
    assert "settled by [b]ana" in tenuto("show", runs.list_sync()[0].id).out


def test_clear_margins(tenuto, server):
    server.respond = lambda seen: Say("Hi.", input_tokens=5000)
    Agent("a", model=MODELS["chat"]).run_sync("Hi")
    assert tenuto("budgets", "clear-margins").out == "Margins cleared: 1.\n"
