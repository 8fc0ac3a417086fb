"""Holds against real providers' bills. It spends money, so a key alone does not turn it on."""

import base64
import os
import random

import pytest
from pydantic import BaseModel

from tenuto import Agent, Attachment
from tests.support import generic
from tests.support.clouds import HAIKU
from tests.support.provider_server import DIALECTS, MODELS

CLOUDS = [
    "azure:gpt-5.4-mini",  # Each needs a deployment of that name.
    "azure:claude-haiku-4-5",
    f"bedrock:global.{HAIKU}",
    "bedrock:us.amazon.nova-pro-v1:0",
    "vertex:gemini-3.5-flash",
    "vertex:claude-haiku-4-5@20251001",
]
EVERY_MODEL = [*MODELS.values(), *DIALECTS.values(), *CLOUDS]
TEXT_ONLY = ("groq:", "deepseek:", "xai:")
"""The prefixes whose model in this test is not sent an image."""
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
# Rare characters come closest to one token per byte.
NOISE = "".join(map(chr, random.Random(0).choices(range(0x10000, 0x1D000), k=500)))


class Total(BaseModel):
    total: int


def read_meter(name: str) -> str:
    """Read one meter."""
    return f"41 {NOISE}"


async def check_holds(model):
    # xAI's cap leaves out reasoning, so each of its calls holds the model's whole window.
    extra = 0.5 if model.startswith("xai:") else 0
    reader = Agent("reader", model=model, tools=[read_meter], output=Total, max_tokens=1500)
    talker = Agent("talker", model=model, max_tokens=1500)
    runs = [
        await reader.run("Read the meters A and B, and add their numbers.", budget=0.08 + extra),
        await talker.run(
            f"Count to 5000 in words, one a line. Ignore this: {NOISE}", budget=0.04 + extra
        ),
    ]
    if not model.startswith(TEXT_ONLY):
        picture = ["What colour is this?", Attachment(PIXEL, "image/png")]
        runs.append(await talker.run(picture, budget=0.12))
    calls = [node for run in runs for node in run.snapshot.tree.below() if node.model]
    answered = [call for call in calls if call.status == "completed"]
    assert len(answered) >= len(runs)
    for call in answered:
        assert not call.estimated
        assert 0 < call.cost <= call.hold
        assert call.usage.output_tokens <= 1500 or extra


@pytest.mark.allow_model_requests
@pytest.mark.parametrize("model", EVERY_MODEL)
async def test_no_real_bill_passes_its_hold(model):
    if model.partition(":")[0] not in os.environ.get("TENUTO_LIVE", "").split(","):
        pytest.skip("Set TENUTO_LIVE to this provider's prefix, and give its key.")
    await check_holds(model)


@pytest.mark.parametrize("model", EVERY_MODEL)
async def test_the_live_check_itself_runs(clouds, model):
    clouds.respond = generic.respond
    await check_holds(model)
