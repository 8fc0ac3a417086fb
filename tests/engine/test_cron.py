"""Which times a schedule names, and what it refuses."""

from datetime import UTC, datetime
from itertools import pairwise

import pytest

from tenuto import Agent, ConfigError, InputError, Model, Schedule, Worker, Workflow

pytestmark = pytest.mark.sqlite_only

job = Workflow("job", input=int | None).step(lambda state: 1)
SPRING, AUTUMN = datetime(2027, 3, 27, 23, tzinfo=UTC), datetime(2027, 10, 30, 23, tzinfo=UTC)


@pytest.mark.parametrize(
    ("cron", "after", "ticks"),
    [
        ("30 2 * * *", SPRING, "28 03:00+0200, 29 02:30+0200, 30 02:30+0200"),
        ("30 2 * * *", AUTUMN, "31 02:30+0200, 01 02:30+0100, 02 02:30+0100"),
        ("0 30 2 * * *", AUTUMN, "31 02:30+0200, 01 02:30+0100, 02 02:30+0100"),
        ("0 2,3 * * *", SPRING, "28 03:00+0200, 29 02:00+0200, 29 03:00+0200"),
        ("30 * * * *", SPRING, "28 00:30+0100, 28 01:30+0100, 28 03:30+0200"),
        ("30 * * * *", AUTUMN, "31 01:30+0200, 31 02:30+0200, 31 02:30+0100"),
        ("@hourly", AUTUMN, "31 02:00+0200, 31 02:00+0100, 31 03:00+0100"),
    ],
)
def test_a_clock_change_neither_drops_nor_repeats_a_daily_tick(cron, after, ticks):
    found = Schedule(job, cron, timezone="Europe/Berlin").next_ticks(3, after=after)
    assert ", ".join(f"{tick:%d %H:%M%z}" for tick in found) == ticks


@pytest.mark.parametrize("cron", ["30 2 * * *", "0 0 * * *", "15 1-3 * * *", "*/20 2 * * *"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Berlin", "2027-03-27"),
        ("Europe/Berlin", "2027-10-30"),
        ("America/Havana", "2027-03-13"),
        ("America/Havana", "2027-11-06"),
        ("Australia/Lord_Howe", "2027-04-02"),
        ("Australia/Lord_Howe", "2027-10-01"),
    ],
)
def test_workers_find_the_ticks_that_are_announced(cron, zone, day):
    schedule = Schedule(job, cron, timezone=zone)
    ticks = schedule.next_ticks(9, after=datetime.fromisoformat(f"{day}T00:00Z"))
    for tick, following in pairwise(int(each.timestamp()) for each in ticks):
        moments = [*range(tick, min(following, tick + 7200), 600), following - 0.5]
        assert {schedule.cron.latest_tick(moment) for moment in moments} == {tick}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cron": "0 2 * *"}, ConfigError, "has 4 fields"),
        ({"cron": "61 * * * *"}, ConfigError, "cannot be read.*out of range"),
        ({"cron": "@sometimes"}, ConfigError, "cannot be read"),
        ({"cron": "0 0 30 2 *"}, ConfigError, "never comes"),
        ({"cron": "R 2 * * *"}, ConfigError, "random field"),
        ({"cron": "1," * 600}, ConfigError, "longer than"),
        ({"cron": 5}, ConfigError, "must be text"),
        ({"timezone": "Berlin"}, ConfigError, "no time zone 'Berlin'"),
        ({"timezone": "Europe"}, ConfigError, "no time zone"),
        ({"timezone": ""}, ConfigError, "no time zone"),
        ({"definition": print}, ConfigError, "an agent or a workflow"),
        ({"input": "many"}, InputError, "does not fit"),
        ({"metadata": {"schedule": 1}}, ConfigError, "sets the metadata key"),
        ({"metadata": {"": 1}}, InputError, "metadata key"),
        ({"group": ""}, InputError, "group="),
        ({"max_delay": 0}, ConfigError, "at least a minute"),
        ({"model": Model("anthropic:claude-haiku-4-5")}, ConfigError, "a model's name"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Schedule(**{"definition": job, "cron": "@daily", **options})


def test_schedules_of_one_definition_need_names_and_a_worker_fires_those_of_its_queues():
    agent = Agent("agent")
    first, second = (Schedule(agent, cron, input="Go.") for cron in ("@daily", "@hourly"))
    with pytest.raises(ConfigError, match="Two schedules are named 'agent'"):
        Worker([first, second])

    elsewhere = Schedule(agent, "@daily", input="Go.", queue="reports")
    worker = Worker([first, first, elsewhere])
    assert (worker.schedules, list(worker.catalog.values())) == ([first], [agent])
