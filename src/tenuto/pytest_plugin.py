"""Gives every test a throwaway database, and fails it on a real model request.

It loads in every project that installs Tenuto, so the runtime is imported only once it is used.
"""

import contextlib
import sys
import tempfile
import traceback
from collections.abc import Generator, Iterator
from types import TracebackType
from typing import TYPE_CHECKING

import pytest

from tenuto.errors import RunFailed

if TYPE_CHECKING:
    from tenuto.testing import Fakes

_FAKES = pytest.StashKey["Fakes"]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "allow_model_requests: let agents call their real models")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """A forbidden request fails the test once, even if the code under test caught it."""
    __tracebackhide__ = True
    try:
        result = yield
    except RunFailed as error:
        _hide_own_frames(item, error)
        raise
    finally:
        problem = item.stash[_FAKES].take_problem() if _FAKES in item.stash else None
    if problem:
        _hide_own_frames(item, problem)
        raise problem
    return result


@pytest.fixture
def tenuto_database_url() -> Iterator[str]:
    """The URL of a test's own empty database. Override this fixture to test against another."""
    with tempfile.TemporaryDirectory(prefix="tenuto-", ignore_cleanup_errors=True) as folder:
        yield f"sqlite:///{folder}/tenuto.db"


@pytest.fixture(autouse=True)
def _tenuto_sandbox(request: pytest.FixtureRequest, tenuto_database_url: str) -> Iterator[None]:
    from tenuto.models.interception import intercepting
    from tenuto.settings import overridden

    item = request.node
    with (
        pytest.MonkeyPatch.context() as patch,
        overridden(database_url=tenuto_database_url, retry_seconds=0.001),
        intercepting(lambda caller, real: _fakes_of(item)._intercept(caller, real)),
    ):
        patch.setenv("TENUTO_DATABASE_URL", tenuto_database_url)  # For subprocesses.
        yield
        if journal := sys.modules.get("tenuto.journal.database"):
            journal.close_all()
    with contextlib.suppress(KeyError):
        del item.stash[_FAKES]


@pytest.fixture
def tenuto_fake(request: pytest.FixtureRequest) -> "Fakes":
    """`fake`, for projects that have a fixture of their own by that name."""
    return _fakes_of(request.node)


@pytest.fixture
def fake(tenuto_fake: "Fakes") -> "Fakes":
    """`fake(agent, *replies)` scripts an agent, and returns its `FakeModel`."""
    return tenuto_fake


def _fakes_of(item: pytest.Item) -> "Fakes":
    from tenuto.testing import Fakes

    allowed = item.get_closest_marker("allow_model_requests") is not None
    return item.stash.setdefault(_FAKES, Fakes(allow_requests=allowed))


def _hide_own_frames(item: pytest.Item, error: BaseException) -> None:
    """Strip a traceback of Tenuto's dozens of frames, so that the report shows the user's."""
    if item.config.getoption("fulltrace"):
        return
    for each in filter(None, (error, error.__cause__)):
        kept = None
        for frame, line in reversed(list(traceback.walk_tb(each.__traceback__))):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("tenuto", "asyncio", "concurrent"):
                kept = TracebackType(kept, frame, frame.f_lasti, line)
        each.__traceback__ = kept
