"""Gives every test a throwaway database, and fails it on a real model request."""

import shutil
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tenuto.testing import Fakes


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "allow_model_requests: let agents call their real models")


@pytest.fixture
def tenuto_database_url() -> Iterator[str]:
    """Override this to test against another database."""
    folder = tempfile.mkdtemp(prefix="tenuto-")
    yield f"sqlite:///{folder}/tenuto.db"
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def _tenuto_sandbox(tenuto_database_url: str, fake: "Fakes") -> Iterator[None]:
    from tenuto.journal.database import close_all
    from tenuto.settings import overridden

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENUTO_DATABASE_URL", tenuto_database_url)  # For subprocesses.
        with overridden(database_url=tenuto_database_url, retry_seconds=0.001):
            yield
            close_all()


@pytest.fixture
def fake(request: pytest.FixtureRequest) -> "Iterator[Fakes]":
    """`fake(agent, *replies)` scripts an agent, and returns its `FakeModel`."""
    from tenuto.testing import Fakes

    allowed = request.node.get_closest_marker("allow_model_requests") is not None
    with Fakes(allow_requests=allowed) as fakes:
        yield fakes
