"""Small builders shared by the tests of the model layer."""

from contextlib import contextmanager

import pytest

from tenuto.messages import Prompt, Request, ToolSpec
from tenuto.models.backend import CallFailed
from tenuto.pricing.limits import to_usd
from tests.support.provider_server import MODELS, ProviderServer

LOOKUP = ToolSpec(
    "lookup", "Fetch an order.", {"type": "object", "properties": {"id": {"type": "integer"}}}
)
SCORE = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}
HELLO = Prompt(("Hello?",))

every_format = pytest.mark.parametrize("name", MODELS.values(), ids=MODELS)
streamed_or_not = pytest.mark.parametrize(
    "on_delta", [None, lambda kind, text: None], ids=["whole", "streamed"]
)


def ask(*messages, **fields) -> Request:
    return Request(messages or (HELLO,), **fields)


def total(*answers):
    return to_usd(sum(answer.cost for answer in answers))


async def failure_of(sending) -> CallFailed:
    with pytest.raises(CallFailed) as caught:
        await sending
    return caught.value


def keep_connections(monkeypatch):
    """Lift the time limits on connections, which a loaded machine can exceed."""
    monkeypatch.setattr("tenuto.models.hosted.bodies._DRAIN_SECONDS", 600)
    monkeypatch.setattr("tenuto.models.hosted.http._IDLE_SECONDS", 600)
    monkeypatch.setattr("tenuto.models.hosted.http._TIMEOUTS", {"connect": 600})


@contextmanager
def serving(monkeypatch):
    with ProviderServer() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
