import pytest

from tests.support.models import serving


@pytest.fixture
def server(monkeypatch):
    with serving(monkeypatch) as running:
        yield running
