"""What is saved comes back with the same type, value and behaviour, or is refused by field."""

import sqlite3
import threading
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum, Flag, IntEnum
from fractions import Fraction
from ipaddress import ip_address, ip_network
from itertools import count
from pathlib import Path
from time import gmtime
from types import SimpleNamespace
from typing import Annotated, Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    RootModel,
    SecretStr,
    create_model,
)

from tenuto import (
    Agent,
    AnswerRefused,
    DefinitionChanged,
    InputError,
    RunFailed,
    Workflow,
    runs,
    tool,
)
from tenuto.testing import call

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")


class Colour(Enum):
    RED = "red"


class Level(IntEnum):
    HIGH = 2


class Access(Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Decimal


class Markup(str):
    pass


@dataclass(frozen=True, slots=True)
class Slot:
    at: datetime


@dataclass
class Doubled:
    n: int

    def __post_init__(self):
        self.n *= 2
        self.was = self.n // 2


class Page(BaseModel, Generic[T]):
    items: list[T]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str = Field(alias="Name")
    anything: Any = None
    internal: int = Field(default=0, exclude=True)
    site: HttpUrl | None = None
    _notes: list = PrivateAttr(default_factory=list)


class Tags(RootModel[set[str]]):
    pass


class Recent(OrderedDict):
    pass


class Groups(defaultdict):
    pass


@dataclass
class Queried:
    __typename__: str


Row = namedtuple("row", "id")
Parsed = TypeVar("Parsed")


def noted(model):
    model._notes.append(Decimal(1))
    return model


VALUES = [
    Decimal("10.0"),
    {1: "a", (2, 3): b"\xff", None: True, "$decimal": "1"},
    (1, [2.0, {3}], frozenset("a")),
    [float("inf"), -0.0, 10**5000 > 0, 3 + 4j, Fraction(1, 3), range(1, 9, 2), bytearray(b"a")],
    "a\0b\ud800",
    datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN, fold=1),
    [datetime(2027, 1, 1, tzinfo=UTC), time(9, tzinfo=timezone(timedelta(hours=1), "CET"))],
    [date(2027, 1, 1), timedelta(days=-1, microseconds=1), BERLIN, UUID(int=7), Path("a/b")],
    [ip_address("::1"), ip_network("127.0.0.0/8"), SimpleNamespace(a=Decimal(1))],
    [Counter("aab"), OrderedDict(b=1, a=2), deque([1], 3), defaultdict(list, a=[1])],
    [Colour.RED, Level.HIGH, Access.READ | Access.WRITE, Point(1, Decimal(2))],
    {"slots": [Slot(datetime(2027, 3, 27, 9, tzinfo=BERLIN))], "doubled": Doubled(2)},
    Page[Slot](items=[Slot(datetime(2027, 3, 27, tzinfo=BERLIN))]),
    noted(Open(Name="a", anything=(Decimal(1),), internal=7, site="http://a.test", more={1})),
    Tags({"a"}),
    [Row(1), Page[Parsed](items=[1])],
    [Recent(b=1, a=2), Groups(list, a=[1]), Queried("User")],
    [gmtime(0), date(2027, 1, 5).isocalendar()],
    [numpy.float64(1.5), numpy.int8(3), numpy.arange(4).reshape(2, 2)],
]


def described(value):
    """Tells apart what `==` does not, such as 1 and 1.0, or two zones at the same instant."""
    return repr(value), value.model_fields_set if isinstance(value, BaseModel) else None


@pytest.mark.both_databases
@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
async def test_a_value_with_no_annotation_comes_back_from_every_place(value):
    seen = []

    @tool
    def echo(given: Any):
        return given

    flow = (
        Workflow("flow")
        .step(lambda s: echo(s.input), name="step")
        .map(lambda item: item, over=lambda s: [s["step"]], name="items")
        .await_human("answer")
        .await_event("event")
        .step(lambda s: seen.extend([s.input, s["step"], *s["items"], s["answer"], s["event"]]))
    )
    run = await (await flow.run(value)).send("event", value)
    await (await flow.load(run.id)).resume(value)

    assert list(map(described, seen)) == [described(value)] * 5
    assert isinstance(value, list) or all(each == value for each in seen)


async def test_a_day_later_is_the_same_time_in_its_zone():
    def first() -> datetime:
        return datetime(2027, 3, 27, 9, tzinfo=BERLIN)

    def next_day(when: datetime) -> str:
        return (when + timedelta(days=1)).astimezone(BERLIN).strftime("%H:%M")

    assert (await Workflow("rota").step(first).step(next_day).run()).output == "09:00"


async def test_what_models_and_other_readers_see_is_plain_json(fake):
    writer = Agent("writer")
    model = fake(writer, "Done.")
    value = {1: Decimal("1.50"), 2: Open(Name="a", internal=7)}

    run = await Workflow("flow").step(lambda: value, name="make").step(writer).run()

    shown = '{"1": "1.50", "2": {"Name": "a", "anything": null, "site": null}}'
    assert model.prompts == [shown]
    assert (await runs.load(run.id)).outputs["make"]["1"] == "1.50"


class Login(BaseModel):
    password: SecretStr


@dataclass
class Holder:
    things: list


class Drifting(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=moment.month % 2)

    def dst(self, moment):
        return None


def local_instance():
    @dataclass
    class Local:
        n: int

    return Local(1)


def cycle():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"logins": [Login(password="hunter2")]}, r"logins\[0\]\.password is a secret.*in deps"),
        (Holder([1, threading.Lock()]), r"things\[1\] is a lock\. Use plain data"),
        (Holder(iter([1])), r"things is a list_iterator\. Turn it into a list"),
        ({"at": datetime(2027, 1, 1, tzinfo=Drifting())}, r"at is a datetime.*ZoneInfo"),
        (defaultdict(lambda: 1), "Turn it into a dict"),
        (local_instance(), "Local.* Define the class at the top level"),
        (cycle(), r"\[0\] contains itself"),
    ],
    ids=range(7),
)
async def test_a_value_that_cannot_come_back_is_refused_by_field(value, message):
    with pytest.raises(RunFailed, match=f"output of 'make' cannot be saved.*{message}"):
        await Workflow("flow").step(lambda: value, name="make").run()
    with pytest.raises(InputError, match=f"input of 'flow' cannot be saved.*{message}"):
        await Workflow("flow").step(lambda: None).run(value)


async def test_a_secret_is_refused_in_a_prompt_an_answer_and_metadata():
    login = Login(password="hunter2")
    run = await Workflow("ask").await_human("login", schema=Login).run()

    with pytest.raises(InputError, match="password is a secret"):
        await Agent("writer").run(login)
    with pytest.raises(InputError, match="key is a secret"):
        await Agent("writer").run("Hi.", metadata={"key": login.password})
    for answer in login, {"password": "hunter2"}:
        with pytest.raises(AnswerRefused, match="password is a secret"):
            await run.resume(answer)
    assert (await run.refresh()).waits == run.waits


async def test_a_generator_gives_its_items_wherever_it_is_passed():
    @tool
    def total(first: Iterable[int], more: dict[str, Iterable[int]]) -> int:
        return next(first) + sum(first) + sum(more["a"])

    double = Workflow("double").map(lambda n: n * 2)

    def work():
        yield total((n for n in (1, 2)), {"a": map(int, "34")})
        yield double.run_sync(map(int, "12")).output

    assert (await Workflow("flow").step(work).run()).output == [10, [2, 4]]


async def test_an_endless_generator_is_refused():
    with pytest.raises(InputError, match="at most 5,000,000 items"):
        await Workflow("flow").step(lambda: None).run(count())


class Query:
    """Runs only when it is read, and prints only its first rows."""

    def __init__(self, connection):
        self._connection = connection

    def __iter__(self):
        return ({"n": n} for [n] in self._connection.execute("SELECT n FROM stock"))

    def __repr__(self):
        return "<Query [...]>"


def stock():
    connection = sqlite3.connect(":memory:")  # Usable only in the thread that opens it.
    connection.execute("CREATE TABLE stock (n)")
    connection.executemany("INSERT INTO stock VALUES (?)", [[n] for n in range(100)])
    return Query(connection)


def frame():
    import pandas

    return pandas.DataFrame({"n": range(100)})


@pytest.mark.parametrize("source", [stock, frame])
async def test_a_model_is_shown_every_row(fake, source):
    def nested():
        return {"rows": source()}

    model = fake("clerk", [call(source), call(nested)], "Done.")
    await Agent("clerk", tools=[source, nested]).run("Stock?")

    rows = [{"n": n} for n in range(100)]
    assert [result.content for result in model.tool_results] == [rows, {"rows": rows}]


async def test_a_table_keeps_its_labels_and_its_gaps(fake):
    import pandas

    def sales():
        sold = pandas.DataFrame({"shop": ["a", "b"], "sum": [1.5, None]}).set_index("shop")
        return [sold, sold["sum"]]

    model = fake("clerk", call(sales), "Done.")
    await Agent("clerk", tools=[sales]).run("Sales?")

    rows = [{"shop": "a", "sum": 1.5}, {"shop": "b", "sum": None}]
    assert model.tool_results[0].content == [rows, rows]


async def test_a_step_saves_a_query_as_the_list_that_it_declares():
    def rows() -> list[dict]:
        return stock()

    assert len((await Workflow("flow").step(rows).run()).output) == 100
    with pytest.raises(RunFailed, match=r"DataFrame\. Use its rows"):
        await Workflow("flow").step(frame).run()


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


Cents = Annotated[
    Money,
    PlainValidator(lambda given: given if isinstance(given, Money) else Money(given)),
    PlainSerializer(lambda money: money.cents),
]


class Bill(BaseModel):
    total: Cents
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


async def test_a_foreign_type_is_saved_by_the_serializer_that_it_is_declared_with():
    def price() -> Cents:
        return Money(5)

    run = await Workflow("flow").step(price).step(lambda s: Bill(total=s.previous)).run()

    assert (run.outputs["price"].cents, run.output.total.cents) == (5, 5)


async def test_a_completed_run_is_read_whatever_its_validators_see_now(fake):
    in_stock = {"a"}

    def stocked(sku):
        if sku not in in_stock:
            raise ValueError("sold out")
        return sku

    class Order(BaseModel):
        sku: Annotated[str, AfterValidator(stocked)]

    def sell(order: Order) -> Annotated[str, AfterValidator(stocked)]:
        return order.sku

    clerk = Agent("clerk", output=Order)
    fake(clerk, {"sku": "a"})
    flow = Workflow("flow", input=Order).step(clerk).step(sell).await_human("done")
    flow = flow.step(lambda s: s.input)
    run = await flow.run({"sku": "a"})
    in_stock.clear()

    run = await flow.load((await run.resume()).id)

    assert (run.output.sku, run.outputs["clerk"].sku, run.outputs["sell"]) == ("a", "a", "a")


def returning(kind, value):
    def make():
        return value

    make.__annotations__["return"] = kind
    return Workflow("flow").step(make)


async def test_a_deploy_validates_only_the_fields_that_it_changed():
    cents = (Annotated[int, AfterValidator(lambda euros: euros * 100)], ...)
    old = create_model("Sale", cents=cents, colour=str)
    new = create_model("Sale", cents=cents, colour=Colour, note=(str, "none"))
    run = await returning(old, {"cents": 5, "colour": "red"}).run()

    sale = (await returning(new, None).load(run.id)).output
    renamed = (await returning(create_model("Deal", colour=str), None).load(run.id)).output

    assert (type(sale), sale.cents, sale.colour, sale.note) == (new, 500, Colour.RED, "none")
    assert renamed.colour == "red"
    stricter = await returning(create_model("Sale", colour=int), None).load(run.id)
    with pytest.raises(DefinitionChanged, match="colour"):
        _ = stricter.output


@pytest.mark.both_databases
async def test_a_tool_that_has_acted_is_not_run_again_for_a_wrong_result():
    paid = []

    def charging(annotation):
        def charge():
            paid.append(1)
            return 81

        charge.__annotations__["return"] = annotation
        return Workflow("flow").step(tool(charge))

    for id in "fixed", "supplied":
        with pytest.raises(RunFailed, match="not of its declared type"):
            await charging(str).run({}, id=id)

    assert (await (await charging(int).load("fixed")).retry()).output == 81
    waiting = await (await charging(str).load("supplied")).retry()
    assert (await waiting.retry()).waits == waiting.waits
    assert "charge has run" in waiting.waits[0].reason
    assert (await waiting.supply(result="81")).output == "81"
    assert paid == [1, 1]


@dataclass
class Receipt:
    lock: Any = field(default_factory=threading.Lock)


@pytest.mark.parametrize("result", [Receipt, lambda: "x" * 32_000_000], ids=["live", "huge"])
async def test_a_tool_that_has_acted_is_not_run_again_for_a_refused_result(result):
    paid = []

    @tool
    def charge():
        paid.append(1)
        return result()

    with pytest.raises(RunFailed) as failed:
        await Workflow("flow").step(lambda: charge()).run()
    run = await failed.value.run.retry()

    assert ([wait.kind for wait in run.waits], paid) == (["outcome"], [1])


async def test_a_result_that_cannot_be_read_is_an_error_for_the_model(fake):
    def closed():
        query = stock()
        query._connection.close()
        return query

    model = fake("clerk", call(closed), "Done.")
    await Agent("clerk", tools=[closed]).run("Stock?")

    assert "The tool ran, but its result cannot be read" in model.tool_results[0].content


async def test_an_approver_who_edits_one_argument_leaves_the_others_as_they_were():
    @tool(approval=True)
    def book(at: datetime, key: SecretStr, seats: int) -> list:
        return [at.tzinfo, key.get_secret_value(), seats]

    at = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
    run = await Workflow("flow").step(lambda: book(at, SecretStr("k"), 9)).run()
    run = await run.approve(arguments={**run.waits[0].arguments, "seats": 2})

    assert run.output == [BERLIN, "k", 2]


async def test_a_table_s_rows_are_saved_and_shown_with_their_times_and_gaps():
    import pandas

    paid = pandas.to_datetime(["2027-01-01 00:00:00.000000001", None]).tz_localize(BERLIN)
    rows = pandas.DataFrame({"paid": paid, "took": paid - paid[0]}).to_dict("records")

    run = await Workflow("flow").step(lambda: [*rows, pandas.NA], name="rows").run()

    assert repr(run.output) == repr([*rows, pandas.NA])
    first, *gaps = (await runs.load(run.id)).outputs["rows"]
    assert first["paid"].startswith("2027-01-01T00:00:00")
    assert gaps == [{"paid": None, "took": None}, None]


async def test_a_model_is_shown_an_integer_index_that_is_not_the_position(fake):
    import pandas

    def totals():
        table = pandas.DataFrame({"eur": [3]}, index=[4471])
        return [table, table["eur"]]

    model = fake("clerk", call(totals), "Done.")
    await Agent("clerk", tools=[totals]).run("Totals?")

    assert model.tool_results[0].content == [[{"index": 4471, "eur": 3}]] * 2


class Broken(dict):
    def keys(self):
        raise OSError("gone")

    __iter__ = keys


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            Broken(a=1),
            r"a Broken that cannot be copied \(OSError\('gone'\)\)\. Turn it into a dict",
        ),
        (UserDict(a=1), r"a UserDict\. Turn it into a dict"),
        (Path().stat(), "a stat_result that cannot be copied"),
        (Groups(lambda: 1), "a defaultdict that would change"),
    ],
    ids=range(4),
)
async def test_an_odd_container_is_refused_by_field(value, message):
    with pytest.raises(RunFailed, match=rf"saved: rows\[0\] is {message}"):
        await Workflow("flow").step(lambda: {"rows": [value]}).run()


async def test_infinity_answers_a_wait_that_is_known_only_by_its_schema():
    def asking(schema):
        inner = Workflow("inner").await_human("limit", schema=schema)
        return Workflow("outer").step(lambda: inner.run_sync().output).run()

    unbounded, bounded = await asking(float), await asking(Annotated[float, Field(le=10)])

    assert (await unbounded.resume(float("inf"))).output == float("inf")
    with pytest.raises(AnswerRefused, match="greater than the maximum"):
        await bounded.resume(float("inf"))
