"""A saved value is read by a new process, by new code, and when live data has changed."""

import os
import shutil
import subprocess
import sys
import threading
from dataclasses import field, make_dataclass
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    PrivateAttr,
    create_model,
)

from tenuto import Agent, Review, Workflow, configure
from tenuto.evals import Verdict
from tenuto.testing import FakeModel
from tests.values.stored import app
from tests.values.test_round_trips import BERLIN, Colour, returning

pytestmark = pytest.mark.sqlite_only

FLOW = """
from typing import Generic, Literal, TypeVar
from pydantic import BaseModel
from tenuto import Workflow
from shop.prices import price

T = TypeVar("T")
class Item(BaseModel):
    sku: str
class Page(BaseModel, Generic[T]):
    items: list[T]

def page() -> Page:
    return Page[list[Item | Literal["gap"] | None]](items=[[Item(sku="a")]])
def report():
    from shop.reports import Report
    return {"report": Report()}

flow = Workflow("flow").step(page).step(lambda: [Item(sku="b"), price()], name="plain")
flow = flow.await_human("go").step(lambda s: repr([*s["page"].items[0], *s["plain"]]), name="end")
lazy = Workflow("lazy").step(report)
if __name__ == "__main__":
    flow.run_sync(id="script")
"""


@pytest.fixture
def python(tmp_path):
    """Runs a new process in a project with the package `shop`."""
    (shop := tmp_path / "shop").mkdir()
    model = "from pydantic import BaseModel\nclass {}(BaseModel): pass\n".format
    (shop / "flow.py").write_text(FLOW)
    (shop / "prices.py").write_text(model("Price") + "def price(): return Price()")
    (shop / "reports.py").write_text(model("Report"))
    env = os.environ | {
        "TENUTO_DATABASE_URL": f"sqlite:///{tmp_path}/runs.db",
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
    }

    def run(*args):
        done = subprocess.run(
            [sys.executable, *args], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    return run


def test_a_script_s_run_is_resumed_by_its_package_with_classes_made_at_run_time(python):
    assert python("shop/flow.py") == ""

    resume = "from shop.flow import flow; print(flow.load_sync('script').resume_sync('y').output)"
    assert python("-c", resume) == "[Item(sku='a'), Item(sku='b'), Price()]\n"


@pytest.mark.parametrize("header", ["", "import tenuto"])
def test_a_class_that_only_a_step_imports_is_refused_each_time(python, tmp_path, header):
    reports = tmp_path / "shop/reports.py"
    reports.write_text(f"{header}\n{reports.read_text()}")
    script = """
import shop.flow, tenuto
for _ in range(2):
    try: shop.flow.lazy.run_sync()
    except tenuto.RunFailed as error: print(error)
"""

    refusal = "report is a Report, and a new process would not have loaded shop.reports"
    assert python("-c", script).count(refusal) == 2


def test_a_class_is_saved_however_its_module_was_imported_before_the_run(python, tmp_path):
    (tmp_path / "catalogue.py").write_text("from shop.reports import Report\nALL = [Report()]")
    script = """
from catalogue import ALL
from tenuto import Workflow
print(Workflow("flow").step(lambda: ALL).run_sync().output)
"""

    assert python("-c", script) == "[Report()]\n"


def test_a_module_that_the_application_imports_while_a_step_runs_is_not_the_step_s(python):
    script = """
import asyncio, importlib.util
from tenuto import Workflow
async def main():
    began, done = asyncio.Event(), asyncio.Event()
    async def slow():
        importlib.util.find_spec("shop.reports")
        began.set()
        await done.wait()
    other = asyncio.create_task(Workflow("other").step(slow).run())
    await began.wait()
    from shop.reports import Report
    done.set()
    await other
    print([(await Workflow("flow").step(lambda: Report()).run()).output])
asyncio.run(main())
"""

    assert python("-c", script) == "[Report()]\n"


def test_a_workflow_that_a_step_imports_may_return_its_own_classes(python):
    script = """
from tenuto import Workflow
def nested():
    from shop.flow import Item, Workflow, price
    return len(Workflow("inner").step(price).run_sync().output.model_dump())
print([Workflow("outer").step(nested).run_sync().output for _ in range(2)])
"""

    assert python("-c", script) == "[0, 0]\n"


def test_a_worker_is_sent_only_classes_that_its_workflow_imports(python):
    script = """
import http, tenuto
from shop.flow import flow, price
from shop.reports import Report
print(flow.start_sync([price(), http.HTTPMethod.GET]).status)
try: flow.start_sync({"body": Report()})
except tenuto.InputError as error: print(error)
"""

    started, refused = python("-c", script).splitlines()

    assert started == "queued"
    assert "body is a Report, and a worker need not have loaded shop.reports" in refused


def test_a_run_whose_class_is_not_loaded_says_so_and_goes_on_once_it_is(python):
    begin = "from shop.flow import *; from shop.reports import Report; "
    echo = "flow = Workflow('echo').await_human('go').step(lambda s: s.input); "
    python("-c", f"{begin}{echo}flow.run_sync(Report(), id='1')")

    resume = "flow.load_sync('1').resume_sync('y')"
    printed = python("-c", f"from shop.flow import *; {echo}{resume}")

    assert "Report is not in a loaded module named shop.reports" in printed
    assert python("-c", f"{begin}{echo}print([flow.load_sync('1').retry_sync().output])") == (
        "[Report()]\n"
    )


class Sku:
    def __init__(self, text):
        self.text = text


LIVE = Annotated[str, AfterValidator(app.stocked)]
FOREIGN = Annotated[
    Sku,
    PlainValidator(Sku),
    AfterValidator(lambda sku: app.stocked(sku.text) and sku),
    PlainSerializer(lambda sku: sku.text),
]
CENTS = Annotated[int, BeforeValidator(lambda text: int(text.lstrip("$")) * 100)]


class Locked(BaseModel):
    _lock: Any = PrivateAttr(default_factory=threading.Lock)


class Caching(BaseModel):
    _cache: dict = PrivateAttr(default_factory=dict)


def sale(base=BaseModel, **changes):
    fields = {"sku": LIVE, "code": FOREIGN, "cents": CENTS, "at": datetime, "colour": str}
    return create_model("Sale", __base__=base, **fields | changes)


@pytest.fixture(autouse=True)
def _stock(monkeypatch):
    monkeypatch.setattr(app, "in_stock", {"a"})
    app.refunded.clear()


@pytest.mark.parametrize(
    ("old", "new", "name", "expected"),
    [
        (sale(Locked), sale(Locked), "colour", "red"),
        (sale(), sale(notes=(list, Field(default_factory=list))), "notes", []),
        (sale(), sale(sku=LIVE | None, cents=CENTS | None), "colour", "red"),
        (sale(), sale(colour=Colour), "colour", Colour.RED),
        (sale(), sale(Caching), "_cache", {}),
    ],
    ids=["lock", "factory", "widened", "converted", "private"],
)
async def test_no_deploy_lets_a_validator_fail_or_convert_a_saved_field(old, new, name, expected):
    at = datetime(2027, 1, 1, tzinfo=BERLIN)
    given = {"sku": "a", "code": "a", "cents": "$3", "at": at, "colour": "red"}
    run = await returning(old, given).run()
    app.in_stock.clear()

    sold = (await returning(new, None).load(run.id)).output

    assert (sold.sku, sold.code.text, sold.cents, sold.at.tzinfo) == ("a", "a", 300, BERLIN)
    assert getattr(sold, name) == expected


async def test_a_widened_annotation_does_not_convert_again():
    cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]
    run = await returning(cents, 3).run()

    assert (await returning(cents | None, None).load(run.id)).output == 300


async def test_a_dataclass_gets_a_new_field_without_its_checks_running():
    def define(*more):
        check = {"__post_init__": lambda self: app.stocked(self.sku)}
        return make_dataclass("Line", [("sku", str), *more], namespace=check)

    run = await returning(define(), {"sku": "a"}).run()
    app.in_stock.clear()

    new = define(("notes", list, field(default_factory=list)))
    assert vars((await returning(new, None).load(run.id)).output) == {"sku": "a", "notes": []}


@pytest.fixture
def _released(tmp_path):
    stored = Path(app.__file__).with_name("0.1.0.db")
    configure(database_url=f"sqlite:///{shutil.copy(stored, tmp_path)}")


@pytest.mark.usefixtures("_released")
async def test_an_output_of_0_1_0_is_read_whatever_its_validators_see_now():
    app.in_stock.clear()

    assert dict((await app.orders.load("order")).output) == {"sku": "a", "cents": 500}


@pytest.mark.usefixtures("_released")
@pytest.mark.parametrize("euros", [5, 4], ids=["as_shown", "edited"])
async def test_a_call_of_0_1_0_that_names_no_member_runs_once_it_is_approved(euros):
    run = await app.clerk.load("refund")
    edits = {} if euros == 5 else {"arguments": run.waits[0].arguments | {"euros": euros}}

    await run.approve(**edits)

    assert app.refunded == [(app.Card(account="1"), euros)]


async def test_a_new_call_that_names_no_member_is_not_put_to_an_approver():
    assert ((await app.clerk.run("Refund it.")).output, app.refunded) == ("Done.", [])


async def test_an_answer_is_still_checked_by_live_data():
    run = await Workflow("ask").await_human("skus", schema=tuple[LIVE]).run()
    app.in_stock.clear()

    with pytest.raises(LookupError, match="sold out"):
        await run.resume(("a",))


def pretend_to_be_in(patch, module, *classes):
    """Has Tenuto's classes saved as by a release that kept them in this module."""
    patch.setitem(sys.modules, module, home := ModuleType(module))
    for kind in classes:
        patch.setattr(kind, "__module__", module)
        setattr(home, kind.__name__, kind)


@pytest.mark.parametrize("module", ["tenuto.workflows.evaluate", "tenuto.models.hosted.attempts"])
async def test_tenuto_s_own_classes_are_found_after_they_have_moved(module):
    question = Workflow("question").await_human("go")
    [wait] = (await question.run()).waits
    review = Review(score=9, approved=True, feedback="Good.")
    writer = Agent("writer", model=FakeModel("Draft."))
    reviewer = Agent("reviewer", model=FakeModel(review), output=Review)
    evaluation = (await Workflow("essay").evaluate(writer, evaluator=reviewer).run("Go")).output
    values = [wait, review, evaluation, Verdict(passed=True)]
    flow = Workflow("moved").step(lambda: values, name="made").await_human("go")
    flow = flow.step(lambda state: state["made"] == values, name="same")

    with pytest.MonkeyPatch.context() as patch:
        pretend_to_be_in(patch, module, *map(type, [*values, *evaluation.attempts]))
        await flow.run(id="old")

    assert (await (await flow.load("old")).resume()).output is True
    assert module not in sys.modules


def test_a_class_of_tenuto_s_is_not_imported_for_a_row_nor_taken_for_its_namesake(python, tmp_path):
    (tmp_path / "judged.py").write_text(
        "import sys, tenuto\n"
        "made = lambda: [sys.modules['tenuto.evals'].Verdict(passed=True)]\n"
        "flow = tenuto.Workflow('flow').step(made, name='made').await_human('go')\n"
        "flow = flow.step(lambda state: repr(state['made']), name='end')\n"
    )
    python("-c", "import tenuto.evals, judged; judged.flow.run_sync(id='r')")
    printed = python("-c", "import judged; judged.flow.load_sync('r').resume_sync()")
    assert "its class Verdict is not in a loaded module" in printed
