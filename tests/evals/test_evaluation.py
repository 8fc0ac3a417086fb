import asyncio
import csv
import io
import os
import re
import signal
import time
from decimal import Decimal
from pathlib import Path

import pytest

from tenuto import Agent, Budget, Price, budgets, runs
from tenuto.errors import ConfigError, InputError, RunNotFound
from tenuto.evals import evaluate, list_evals, load_eval
from tenuto.journal.database import database
from tenuto.journal.queries import evals
from tenuto.testing import FakeModel, fail
from tests.support.long_jobs import writer
from tests.support.processes import spawned, until

CASES = [(f"{label} {number}", label) for number in range(5) for label in ("cat", "dog")]
sorter = Agent("sorter", instructions="Name the animal.", max_tokens=10)


def first_word(request):
    return request.messages[0].text.split()[0]


def model(name="fake", wrong=0, price=1):
    """It gets the first `wrong` cases wrong."""
    missed = [text for text, _ in CASES[:wrong]]

    def reply(request):
        return "fish" if request.messages[0].text in missed else first_word(request)

    return FakeModel(reply, name=name, price=Price(input=0, output=price))


async def test_it_reports_metrics_costs_and_failures_with_their_runs():
    report = await evaluate(sorter, CASES, models=[model(wrong=3)])

    [only] = report.models
    assert (only.correct, only.scored, only.errors, only.accuracy) == (7, 10, 0, 0.7)
    assert only.confusion.predicted == ["cat", "dog", "fish"]
    assert only.confusion.counts == [[3, 0, 2], [0, 4, 1]]
    assert only.direct_rate is None
    assert [(f.number, f.expected, f.predicted) for f in only.failures] == [
        (1, "cat", "fish"),
        (2, "dog", "fish"),
        (3, "cat", "fish"),
    ]
    run = await runs.load(only.failures[0].run_id)
    assert (run.output, run.metadata) == ("fish", {"eval": report.id})
    assert await budgets.list() == []
    [budget] = await budgets.list(evals=True)
    assert report.cost == only.cost == budget.spent > 0
    assert only.cost_per_case == only.cost / 10


@pytest.mark.parametrize(("margin", "winner"), [(0, "large"), (0.1, "medium"), (0.3, "small")])
async def test_it_names_the_cheapest_model_within_the_margin(margin, winner):
    models = [model("large", 0, 100), model("medium", 1, 10), model("small", 3, 1)]
    report = await evaluate(sorter, CASES, models=models, margin=margin)
    assert (report.best.model, report.cheapest.model) == ("large", winner)
    assert report.reaches(0.7)
    assert not report.reaches(0.71)


async def test_models_of_one_name_are_scored_apart():
    report = await evaluate(sorter, CASES, models=[model(), model(wrong=10)], margin=1)
    assert [(m.model, m.correct) for m in report.models] == [("fake", 10), ("fake (2)", 0)]
    assert report.cheapest.model == "fake"


async def test_only_what_is_new_is_paid_for():
    first, second = model("first"), model("second")
    await evaluate(sorter, CASES[:6], models=[first])
    relabelled = [(text, "cat") for text, _ in reversed(CASES)]

    report = await evaluate(sorter, relabelled, models=[second, first])

    assert [m.correct for m in report.models] == [5, 5]
    assert (len(first.requests), len(second.requests)) == (10, 10)


async def test_a_repeated_input_is_a_further_sample_and_so_is_another_trial():
    fake = model()
    await evaluate(sorter, [CASES[0]] * 3, models=[fake])
    await evaluate(sorter, [CASES[0]] * 3, models=[fake], trial=2)
    assert len(fake.requests) == 6


async def test_a_changed_agent_is_not_scored_from_old_results():
    fake = FakeModel(lambda request: request.instructions)
    before = await evaluate(Agent("parrot", instructions="cat", model=fake), CASES[:1])
    after = await evaluate(Agent("parrot", instructions="dog", model=fake), CASES[:1])
    assert (before.models[0].correct, after.models[0].correct) == (1, 0)
    assert [summary.id for summary in await list_evals()] == [after.id, before.id]


async def test_cases_stopped_by_the_budget_are_no_errors_and_go_on_under_a_larger_one():
    fake, cap = model(price=1000), Decimal("0.015")
    stopped = await evaluate(sorter, CASES, models=[fake], budget=cap)

    [only] = stopped.models
    assert 0 < only.scored == len(fake.requests) < 10
    assert (only.errors, only.accuracy, only.pending) == (0, 1, 10 - only.scored)
    assert stopped.cost <= cap
    assert (stopped.is_complete, stopped.cheapest, stopped.reaches(0)) == (False, None, False)
    again = await evaluate(sorter, CASES, models=[fake], budget=cap)
    assert (again.cost, again.models[0].scored) == (stopped.cost, only.scored)

    finished = await evaluate(sorter, CASES, models=[fake], budget=1)
    assert (finished.id, finished.models[0].correct, finished.notes) == (stopped.id, 10, [])
    assert len(fake.requests) == 10


@pytest.mark.both_databases
async def test_a_stopped_case_goes_on_under_the_budget_of_another_eval():
    fake = model(price=1000)
    await evaluate(sorter, CASES, models=[fake], budget=0)
    report = await evaluate(sorter, CASES[:4], models=[fake], budget=1)
    assert report.models[0].correct == 4
    assert sorted(budget.spent for budget in await budgets.list(evals=True)) == [0, report.cost]


@pytest.mark.parametrize("name", [None, "team"])
@pytest.mark.parametrize("when_spent", ["answer", "wait"])
async def test_the_evals_budget_leaves_cases_pending_whatever_it_says(name, when_spent):
    agent, cases = writer(), [("Hi", "word")]
    stopped = await evaluate(agent, cases, budget=Budget(0.01, name=name, when_spent=when_spent))
    assert (stopped.models[0].pending, await runs.waits()) == (1, [])

    done = await evaluate(agent, cases, budget=Budget(0.11, name=name, when_spent=when_spent))
    [run] = await runs.list()
    assert (done.models[0].correct, (await runs.load(run.id)).limits_reached) == (1, {})


async def test_a_wait_for_the_agents_own_budget_is_an_error():
    agent = writer(budget=Budget(0.01, when_spent="wait"))
    [only] = (await evaluate(agent, [("Hi", "word")])).models
    assert (only.errors, await runs.waits()) == (1, [])


@pytest.mark.parametrize("when_spent", ["answer", "wait"])
async def test_a_case_that_the_agents_shared_budget_stops_goes_on_after_a_top_up(when_spent):
    agent = writer(budget=Budget(0.01, name="team", when_spent=when_spent))
    for _ in range(2):
        [only] = (await evaluate(agent, [("Hi", "word")])).models
        assert (only.pending, only.errors, await runs.waits()) == (1, 0, [])

    await budgets.top_up("team", 1)

    assert (await evaluate(agent, [("Hi", "word")])).models[0].correct == 1
    assert len(await runs.list()) == 1


async def test_one_budget_covers_all_models():
    models = [model("a"), model("b")]
    report = await evaluate(sorter, CASES, models=models, budget=Budget(calls=6), concurrency=1)
    assert [len(each.requests) for each in models] == [m.scored for m in report.models] == [3, 3]


@pytest.mark.parametrize(
    ("budget", "errors", "pending"), [(Budget(0), 2, 0), (Budget(0, name="team"), 0, 2)]
)
async def test_an_agents_own_cap_is_an_error_and_a_shared_one_is_not(budget, errors, pending):
    report = await evaluate(Agent("capped", model=model(), budget=budget), CASES[:2])
    assert (report.models[0].errors, report.models[0].pending) == (errors, pending)


async def test_errors_count_and_only_an_outage_is_tried_again_unasked():
    fake = FakeModel(fail("Down.", retryable=False), "", "cat", "dog")
    agent = Agent("sorter", model=fake, max_reasks=0)

    async def outcomes(**options):
        [only] = (await evaluate(agent, CASES[:2], concurrency=1, **options)).models
        return only.accuracy, [failure.detail for failure in only.failures]

    accuracy, (outage, empty) = await outcomes()
    assert accuracy == 0
    assert "Down." in outage
    assert "without a usable answer" in empty
    assert await outcomes() == (0.5, [empty])
    assert await outcomes(retry_errors=True) == (1, [])


async def test_cases_run_side_by_side_and_report_progress():
    barrier, seen = asyncio.Barrier(5), []

    async def reply(request):
        await barrier.wait()
        return first_word(request)

    report = await evaluate(
        sorter,
        CASES,
        models=[FakeModel(reply)],
        concurrency=5,
        on_progress=lambda *p: seen.append(p),
    )
    assert report.models[0].correct == 10
    assert seen == [(done, 10) for done in range(11)]


async def test_latency_covers_the_model_call():
    async def slow(request):
        await asyncio.sleep(0.05)
        return "cat"

    [only] = (await evaluate(sorter, CASES[:2], models=[FakeModel(slow)])).models
    assert only.p95_seconds >= only.median_seconds >= 0.049


async def test_a_cancelled_eval_continues():
    reached = asyncio.Event()

    async def hang(request):
        reached.set()
        await asyncio.Future()

    models = [FakeModel("cat", "dog", hang)]
    task = asyncio.create_task(evaluate(sorter, CASES, models=models, concurrency=1))
    await reached.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    [summary] = await list_evals()
    assert (summary.is_complete, summary.models[0].scored) == (False, 2)

    rest = FakeModel(first_word)
    assert (await evaluate(sorter, CASES, models=[rest])).models[0].correct == 10
    assert len(rest.requests) == 8


async def logged_eval(log, dies_at):
    def reply(request):
        if request.messages[0].text == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(log).open("a") as file:
            print(request.messages[0].text, file=file)
        return first_word(request)

    report = await evaluate(sorter, CASES, models=[FakeModel(reply)], concurrency=1)
    return report.models[0].correct


async def test_a_killed_eval_continues_in_another_process(tmp_path):
    log = tmp_path / "calls"
    with spawned(logged_eval, str(log), "cat 3", lease_seconds=1) as process:
        assert await process.ended() == -signal.SIGKILL
    assert await logged_eval(log, None) == 10
    assert log.read_text().splitlines() == [text for text, _ in CASES]


async def test_a_run_that_someone_cancelled_is_replaced():
    fake = model(price=1000)
    await evaluate(sorter, CASES[:1], models=[fake], budget=0)
    [stopped] = await runs.list()
    await (await runs.load(stopped.id)).cancel()
    assert (await evaluate(sorter, CASES[:1], models=[fake])).models[0].correct == 1


@pytest.mark.both_databases
async def test_saved_evals_can_be_listed_loaded_and_pruned():
    report = await evaluate(sorter, CASES, models=[model("a", wrong=2), model("b")])
    [summary] = await list_evals()
    assert [(m.model, m.accuracy) for m in summary.models] == [("a", 0.8), ("b", 1)]
    assert (summary.is_complete, summary.cost) == (True, report.cost)
    assert await load_eval(summary.id) == report

    assert await database().write(evals.delete_old, time.time() - 3600) == 0
    assert await database().write(evals.delete_old, time.time() + 1) == 1
    with pytest.raises(RunNotFound):
        await load_eval(report.id)


async def test_exported_csv_carries_no_formula():
    texts = [
        "=1+1",
        "+1",
        "-1",
        "@SUM(A1)",
        "\t=1",
        " \ufeff=1",
        "a;=1",
        "a\n=1",
        'a;"=1',
        "\uff1d1",
    ]
    echo = FakeModel(lambda request: request.messages[0].text, name="=name")
    report = await evaluate(sorter, [(text, text) for text in [*texts, "a-b, c"]], models=[echo])

    exported = report.to_csv()

    for delimiter in ",;\t":
        rows = csv.reader(io.StringIO(exported, newline=""), delimiter=delimiter)
        cells = [cell for row in rows for cell in row]
        assert not [cell for cell in cells if re.match('[\\s"\ufeff]*[-=+@\uff1d]', cell)]
    inputs = [row["input"] for row in csv.DictReader(io.StringIO(exported, newline=""))]
    assert (inputs[0], inputs[-1]) == ("'=1+1", "a-b, c")


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([], {}, "1 to 100,000 cases"),
        ([("a", "b"), "ab"], {}, "Case 2 must be a pair"),
        ([("a", "b"), ("c", " ")], {}, "Case 2: It has no expected value"),
        ([{"input": "", "expected": "b"}], {}, "Case 1: It has no input"),
        (CASES, {"margin": 2}, "from 0 to 1"),
        (CASES, {"score": len}, "score= takes"),
        (CASES, {"concurrency": 0}, "concurrency must be"),
        (CASES, {"budget": "lots"}, "number of dollars"),
        (CASES, {"models": [""]}, "name is empty"),
    ],
)
async def test_mistakes_are_refused_before_anything_is_sent(cases, options, message):
    fake = model()
    with pytest.raises((InputError, ConfigError), match=message):
        await evaluate(sorter, cases, **{"models": [fake], **options})
    assert (fake.requests, await list_evals()) == ([], [])


@pytest.mark.allow_model_requests
async def test_a_mistyped_last_model_is_refused_before_the_first_is_paid():
    fake = model()
    with pytest.raises(ConfigError, match="No price is known"):
        await evaluate(sorter, CASES, models=[fake, "anthropic:no-such-model"])
    assert not fake.requests


async def test_an_interruption_does_not_make_a_model_look_dear():
    cheap = FakeModel(
        lambda request: asyncio.Future() if len(cheap.requests) == 1 else first_word(request),
        name="cheap",
        price=Price(input=0, output=1),
    )
    models, cases = [cheap, model("dear", price=2)], CASES[:1]
    task = asyncio.create_task(evaluate(sorter, cases, models=models))
    await until(lambda: cheap.requests)
    task.cancel()
    await asyncio.wait([task])

    report = await evaluate(sorter, cases, models=models)

    first, second = report.models
    assert first.cost > second.cost
    assert (report.cheapest.model, first.cost_per_case * 2) == ("cheap", second.cost_per_case)
