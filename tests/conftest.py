import pytest

from tests.support.models import serving


@pytest.fixture
def server(monkeypatch, fake):
    """The loopback provider. Agents that are not scripted reach it through the real clients."""
    fake.allow_requests = True
    with serving(monkeypatch) as running:
        yield running
