"""What a record holds and does not show is kept, made again or refused, and never leaked."""

import io
import logging
import os
import re
import threading
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, PrivateAttr, SecretStr, model_validator

from tenuto import Agent, DefinitionChanged, InputError, RunFailed, Workflow, configure, tool
from tests.values.test_round_trips import BERLIN

SECRET = "hunter2hunter2"


async def saved(value):
    flow = Workflow("flow").step(lambda: value, name="make")
    return (await flow.load((await flow.run()).id)).output


class Ledger:
    def __init__(self):
        self.lines = []


class Cart(BaseModel):
    at: datetime = datetime(2027, 1, 1, tzinfo=BERLIN)
    _ledger: Ledger = PrivateAttr(default_factory=Ledger)
    _text: io.StringIO = PrivateAttr(default_factory=io.StringIO)


@dataclass
class Basket:
    at: datetime = datetime(2027, 1, 1, tzinfo=BERLIN)
    n: int = 1

    def __post_init__(self):
        self.n *= 2
        self._ledger, self._text = Ledger(), io.StringIO()
        self.done, self.log = threading.Event(), logging.getLogger("basket")


@pytest.mark.parametrize("kind", [Cart, Basket])
async def test_a_helper_is_made_again_unless_its_state_would_be_lost(kind):
    untouched, listed, written = kind(), kind(), kind()
    listed._ledger.lines.append(39)
    written._text.write("39")

    copy = await saved(untouched)
    assert (copy._ledger.lines, copy.at.tzinfo, repr(copy)) == ([], BERLIN, repr(untouched))
    with pytest.raises(RunFailed, match=r"\[0\]\._ledger is a Ledger\. .* a dataclass"):
        await saved([listed])
    with pytest.raises(RunFailed, match=r"cart\._text is a StringIO"):
        await saved({"cart": written})


async def test_a_retry_does_not_use_a_tool_s_result_without_its_state():
    @tool
    def fill():
        cart = Cart()
        cart._ledger.lines.append(39)
        return cart

    with pytest.raises(RunFailed) as failed:
        await Workflow("flow").step(lambda: fill()).run()

    assert [wait.kind for wait in (await failed.value.run.retry()).waits] == ["outcome"]


class Task(BaseModel):
    n: int
    _plan: Any = None


class Plan(BaseModel):
    tasks: list[Task]

    @model_validator(mode="after")
    def link(self):
        for task in self.tasks:
            task._plan = self
        self._first = self.tasks[0]
        return self

    _first: Any = None


async def test_a_private_link_leads_to_the_same_object():
    original = Plan(tasks=[{"n": 1}, {"n": 2}])

    plan, tasks = await saved(original), await saved(original.tasks)

    assert all(task._plan is plan for task in plan.tasks)
    assert plan._first is plan.tasks[0]
    assert list(map(id, tasks[1]._plan.tasks)) == list(map(id, tasks))


numbers = count()


class Ticket(BaseModel):
    @cached_property
    def number(self):
        return next(numbers)

    @cached_property
    def lock(self):
        return threading.Lock()


async def test_a_cached_property_keeps_its_value():
    computed, assigned = Ticket(), Ticket()
    assigned.number = -1
    with computed.lock:
        number = computed.number

    assert [ticket.number for ticket in await saved([computed, assigned])] == [number, -1]


async def test_reading_a_cached_property_does_not_make_an_input_another():
    flow, ticket = Workflow("flow").step(lambda: next(numbers)), Ticket()
    first = await flow.run(ticket, id="once")
    _ = ticket.number

    assert (await flow.run(ticket, id="once")).output == first.output


class Request(BaseModel):
    sku: str = "a"
    _loaded_at: datetime = PrivateAttr(default_factory=datetime.now)
    _serial: int = PrivateAttr(default_factory=lambda: next(numbers))
    _tenant: str = "acme"
    _depot: str = "north"
    _auth: dict = PrivateAttr(default_factory=lambda: {"user_id": 1})
    _company_id: int = PrivateAttr(default_factory=lambda: 1)
    _request_id: str = ""


def request(**private):
    made = Request()
    made.__pydantic_private__ |= private
    return made


async def test_private_state_that_is_new_each_time_does_not_make_an_input_another():
    ordered = []

    @tool
    def order(request: Request) -> int:
        ordered.append(request.sku)
        return len(ordered)

    @tool(approval=True)
    def ship() -> None: ...

    def work():
        return [order(Request(sku="a")), order(Request(sku="b")), ship()]

    flow = Workflow("flow").step(work)
    await flow.run(Request(), id="once")
    run = await (await flow.run(Request(), id="once")).approve()

    assert (run.output, ordered) == ([1, 2, None], ["a", "b"])
    with pytest.raises(InputError, match="other input"):
        await flow.run(request(_tenant="other"), id="once")


class Query(BaseModel):
    doc: int = Field(default_factory=lambda: next(numbers), exclude=True)
    amount: float = Field(0.0, exclude=True)
    trace_id: str = Field("", exclude=True)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (Query(), Query(amount=0.0, trace_id="a"), True),
        (request(_auth={"user": 1, "a": 2}), request(_auth={"a": 2, "user": 1}), True),
        (request(_auth={"user": {"seen": 1.5}}), request(_auth={"user": {"seen": 2.5}}), True),
        (Request(), request(_depot="south"), False),
        (Request(), request(_auth={"user_id": 2}), False),
        (Request(), request(_company_id=2), False),
        (Query(doc=1), Query(doc=2), False),
        (Query(amount=10.0), Query(amount=999.0), False),
        (request(_auth={"allow": []}), request(_auth={}), False),
        (request(_depot=[["a"], ["b", "c"]]), request(_depot=[["a", "b"], ["c"]]), False),
        (
            [request(_auth={"a": 1}), request(_auth={})],
            [request(_auth={}), request(_auth={"a": 1})],
            False,
        ),
    ],
    ids=range(11),
)
async def test_hidden_state_is_compared_by_its_shape_and_by_what_was_passed(first, second, is_same):
    flow = Workflow("flow").step(lambda: next(numbers))
    run = await flow.run(first, id="once")

    if is_same:
        assert (await flow.run(second, id="once")).output == run.output
    else:
        with pytest.raises(InputError, match="other input"):
            await flow.run(second, id="once")


async def test_a_replay_stops_at_an_input_that_privately_names_another_tenant():
    tenant = ["acme"]

    @tool
    def read(request: Request) -> str:
        return request._tenant

    @tool(approval=True)
    def ship() -> None: ...

    flow = Workflow("flow").step(lambda: [read(request(_tenant=tenant[0])), ship()])
    run = await flow.run()
    tenant[0] = "other"

    with pytest.raises(DefinitionChanged, match=r"input\._tenant"):
        await run.approve()


async def test_calls_that_differ_only_in_a_private_request_id_are_refused():
    @tool
    def read(request: Request) -> str:
        return request._request_id

    def work():
        return [read(request(_serial=0, _loaded_at=None, _request_id=each)) for each in "ab"]

    with pytest.raises(RunFailed, match="step="):
        await Workflow("flow").step(work).run()


@pytest.mark.parametrize("name", ["_tenant", "_depot"])
async def test_calls_that_differ_only_in_private_state_keep_their_own_results(name):
    order = ["x", "y"]

    @tool
    def read(request: Request) -> str:
        return getattr(request, name)

    @tool(approval=True)
    def ship() -> None: ...

    def work():
        found = {each: read(request(_serial=0, **{name: each})) for each in order}
        ship()
        return found

    run = await Workflow("flow").step(work).run()
    order.reverse()

    assert (await run.approve()).output == {"x": "x", "y": "y"}


class Address(BaseModel):
    line: str = "12 High St"

    @cached_property
    def parsed(self):
        return re.match(r"(\d+) (.*)", self.line)


async def test_a_cached_match_is_made_again():
    address = Address()

    assert address.parsed[1] == (await saved(address)).parsed[1] == "12"


class Login(BaseModel):
    user: str = "ana"
    password: str = Field("", exclude=True)
    options: dict = Field({}, exclude=True)
    _api_key: str = PrivateAttr(default_factory=lambda: os.environ.get("SHOP_LOGIN", ""))


@dataclass
class Account:
    password: Annotated[str, Field(exclude=True)]


def with_key(login):
    login._api_key = SECRET
    return login


@pytest.mark.parametrize(
    ("value", "field"),
    [
        (Login(password=SECRET), "password"),
        (with_key(Login()), "_api_key"),
        (Login(options={"headers": {"Authorization": SECRET}}), "options.headers.Authorization"),
        (Account(SECRET), "password"),
    ],
    ids=["excluded", "private", "nested", "dataclass"],
)
async def test_a_hidden_password_is_refused(value, field):
    with pytest.raises(RunFailed, match=f"saved: {field} is a secret.*in deps"):
        await saved(value)


@pytest.mark.sqlite_only
async def test_a_hidden_password_that_need_not_be_stored_is_used_and_not_stored(
    fake, monkeypatch, tmp_path
):
    class Asker(BaseModel):
        key: SecretStr = Field(exclude=True)

    @tool
    def length(login: Login) -> int:
        return len(login.password)

    (folder := tmp_path / "data").mkdir()
    configure(database_url=f"sqlite:///{folder}/runs.db")
    monkeypatch.setenv("SHOP_LOGIN", SECRET)
    fake("writer", "Done.")

    assert (await saved(Login(user="visible")))._api_key == SECRET
    assert (await Agent("writer").run(Asker(key=SECRET))).output == "Done."
    assert (await Workflow("call").step(lambda: length(Login(password=SECRET))).run()).output == 14
    written = b"".join(file.read_bytes() for file in folder.glob("runs.db*"))
    assert b"visible" in written
    assert SECRET.encode() not in written
