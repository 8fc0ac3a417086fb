"""Run once by the fork server, so that its children have next to nothing left to import."""

import asyncio
import gc
import os
import tempfile

import psycopg  # noqa: F401
import pytest  # noqa: F401 - Children import the test modules that hold their functions.
import rich.console  # noqa: F401
import sqlalchemy.dialects.postgresql  # noqa: F401
import typer  # noqa: F401

import tenuto.engine.consumer
import tenuto.testing  # noqa: F401
from tenuto import Agent
from tenuto.journal.database import close_all
from tenuto.settings import overridden
from tests.support.provider_server import MODELS, ProviderServer, Say, Seen


def _respond(seen: Seen) -> Say:
    calls = [("look_up", {})] if seen.turn == 1 else []
    return Say("Hello.", calls, reasoning="Hm.")


async def _use_every_provider() -> None:
    async def look_up() -> str:
        return "Found."

    for model in MODELS.values():
        await Agent("first", model=model, tools=[look_up]).run("Hello?")


gc.disable()
with tempfile.TemporaryDirectory() as folder, ProviderServer(_respond) as server:
    os.environ.update(server.env)
    with overridden(database_url=f"sqlite:///{folder}/tenuto.db"):
        asyncio.run(_use_every_provider())
        close_all()
gc.freeze()  # A child's collections would otherwise copy all of these pages.
gc.enable()
