"""Run once by the fork server, so that a killed process's successor has nothing left to import."""

import asyncio
import gc
import os
import tempfile

import tests.generated.application  # noqa: F401
from tenuto import Agent, configure
from tests.support.provider_server import MODELS, ProviderServer, Say, Seen


def _respond(seen: Seen) -> Say:
    calls = [("look_up", {})] if seen.turn == 1 else []
    return Say("Hello.", calls, reasoning="Hm.")


async def _use_every_provider() -> None:
    async def look_up() -> str:
        return "Found."

    for model in MODELS.values():
        await Agent("first", model=model, tools=[look_up]).run("Hello?")


with tempfile.TemporaryDirectory() as folder, ProviderServer(_respond) as server:
    os.environ.update(server.env)
    configure(database_url=f"sqlite:///{folder}/tenuto.db")
    asyncio.run(_use_every_provider())
gc.freeze()
