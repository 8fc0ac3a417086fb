"""Naming, pricing and preparing a model, and sharing it between loops."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from tenuto.errors import ConfigError
from tenuto.messages import Prompt, Reply, Text
from tenuto.models import catalog
from tenuto.models.model import Model, as_model
from tenuto.pricing.prices import Price
from tenuto.usage import Usage
from tests.support.models import ask, every_format, keep_connections, total
from tests.support.provider_server import MODELS


def run_script(code: str) -> str:
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize(
    "name",
    [
        "my-finetune",
        "acme:large",
        "openai:my-finetune",
        "openai:gpt-5-nano-pro",
        "openai:gpt-4o-search-preview",
        "anthropic:claude-opus-4-10",
        "anthropic:claude-haiku-4-5-max",
        "google:gemini-3-pro-image-preview",
    ],
)
def test_an_unpriced_model_is_refused_with_the_fix(name):
    for use in Model(name).prepare, lambda: Model(name).worst_case(1, 1):
        with pytest.raises(ConfigError, match=rf'Model\("{name}", .*price=Price\(input='):
            use()


@pytest.mark.parametrize(
    ("dated", "plain"),
    [
        ("anthropic:claude-haiku-4-5-20251001", "anthropic:claude-haiku-4-5"),
        ("anthropic:claude-sonnet-4-20250514", "anthropic:claude-sonnet-4-0"),
        ("openai:gpt-5-nano-2025-08-07", "openai:gpt-5-nano"),
        ("google:gemini-2.5-pro-preview-05-06", "google:gemini-2.5-pro"),
    ],
)
def test_a_dated_release_has_its_familys_price(dated, plain):
    assert Model(dated).worst_case(1000, 100) == Model(plain).worst_case(1000, 100) > 0


def test_a_long_lived_model_follows_a_scheduled_price_change(monkeypatch):
    model, holds = Model("openai:o3"), []
    for day in (9, 10):
        now = datetime(2025, 6, day, 12, tzinfo=UTC)
        monkeypatch.setattr(catalog.time, "time", now.timestamp)
        holds.append(model.worst_case(1, 0))
    assert holds == [10_000, 2_000]


def test_an_own_price_for_claude_still_allows_for_cache_writes():
    model = Model("anthropic:claude-next", price=Price(input=4, output=0))
    assert (model.worst_case(1, 0, cache=False), model.worst_case(1, 0)) == (4000, 5000)


@pytest.mark.parametrize("name", ["ollama:llama3", "local:some/repo"])
def test_own_hardware_is_free_unless_priced(name):
    assert Model(name).worst_case(1000, 1000) == 0
    assert Model(name, price=Price(input=1, output=2)).worst_case(1000, 1000) == 3_000_000


@every_format
def test_a_missing_key_names_its_variable(server, monkeypatch, name):
    variable = name.partition(":")[0].removesuffix("-chat").upper() + "_API_KEY"
    monkeypatch.setenv(variable, " ")
    monkeypatch.delenv("GEMINI_API_KEY", raising=False)
    model = Model(name)
    with pytest.raises(ConfigError, match=f"Set {variable}"):
        model.prepare()
    assert not model.ready
    assert model.worst_case(1, 1) > 0


@pytest.mark.parametrize(
    "arguments",
    [
        {"retries": -1},
        {"retries": 1.5},
        {"max_concurrent": 0},
        {"per_minute": float("nan")},
        {"context_window": 0},
        {"price": 3},
        {"base_url": "localhost:8000"},
        {"options": {"max_tokens": 10}},
        {"options": {"extra_body": {"n": 5}}},
        {"options": {"service_tier": "priority"}},
        {"options": {"extra_headers": {"Anthropic-Beta": "context-1m"}}},
    ],
)
def test_a_bad_argument_is_named(arguments):
    [named] = arguments.get("options", arguments)
    with pytest.raises(ConfigError, match=f"{named}|anthropic-beta"):
        Model(MODELS["anthropic"], **arguments)


@pytest.mark.parametrize("name", ["", "openai:", None, 5])
def test_a_model_needs_a_name(name):
    with pytest.raises(ConfigError, match="name"):
        as_model(name)


def test_repr_hides_the_key():
    assert repr(Model("openai:gpt-5.5", api_key="sk-very-private")) == "Model('openai:gpt-5.5')"


def test_a_name_is_shared_until_its_environment_changes(monkeypatch):
    first = as_model(MODELS["chat"])
    assert as_model(MODELS["chat"]) is as_model(first) is first
    monkeypatch.setenv("OPENAI_API_KEY", "another-dummy-key")
    assert as_model(MODELS["chat"]) is not first


async def test_a_subclass_connects_once_and_is_priced():
    class Echo(Model):
        connections = 0

        def connect(self):
            self.connections += 1
            return self.Backend()

        class Backend:
            async def send(self, request, on_delta):
                return Reply((Text("\ud800"),), usage=Usage(10, 5))

    model = Echo("fake:support", price=Price(input=1, output=2))
    await asyncio.gather(*(asyncio.to_thread(model.prepare) for _ in range(8)))
    answer = await model.send(ask())
    assert (model.connections, answer.cost, answer.reply.usage.calls) == (1, 20_000, 1)
    assert answer.reply.text == "\ufffd"
    assert await model.count(ask()) is None


def test_nothing_heavy_is_imported_before_it_is_needed(server):
    loaded = run_script("""
import sys
from tenuto.pricing.prices import Price
from tenuto.models import schemas
from tenuto.models.model import Model

def show():
    heavy = "anthropic", "genai_prices", "google.genai", "openai", "pydantic_ai"
    print([name for name in heavy if name in sys.modules])

class Fake(Model):
    def connect(self):
        return None

Fake("fake:support", price=Price(input=1, output=1)).prepare()
model = Model("anthropic:claude-haiku-4-5")
show()
model.prepare()
show()
""")
    assert loaded.splitlines() == ["[]", "['anthropic', 'genai_prices', 'pydantic_ai']"]


def test_successive_loops_leave_nothing_open(server):
    run_script(f"""
import asyncio, gc
from tenuto.messages import Prompt, Request
from tenuto.models.model import Model

for model in map(Model, {list(MODELS.values())}):
    for on_delta in None, lambda kind, text: None:
        asyncio.run(model.send(Request((Prompt(("Hi",)),)), on_delta))
gc.collect()
""")
    assert len(server.requests) == 8


@every_format
def test_threads_share_a_model_and_each_loop_reuses_its_connection(server, name, monkeypatch):
    keep_connections(monkeypatch)
    model = Model(name)

    async def converse():
        return [await model.send(ask(), stream) for stream in (None, lambda *_: None, None, None)]

    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda _: asyncio.run(converse()), range(4))
        assert total(*(answer for batch in answers for answer in batch)) == server.bill
    assert server.connections == 4


async def test_hundreds_of_requests_are_in_flight_at_once(server, monkeypatch):
    keep_connections(monkeypatch)
    everyone = asyncio.Barrier(520)

    async def respond(seen):
        await everyone.wait()
        return seen.prompt

    # Both ends of each connection are in this process.
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    server.respond = respond
    model, prompts = Model(MODELS["chat"]), [str(n) for n in range(everyone.parties)]
    model.prepare()
    answers = await asyncio.gather(*(model.send(ask(Prompt((p,)))) for p in prompts))
    assert [answer.reply.text for answer in answers] == prompts
    assert total(*answers) == server.bill


@pytest.mark.parametrize("name", ["mistral:7b", "mistral:latest", "mistral:7b-instruct-q4_0"])
async def test_ollamas_names_for_mistral_are_not_read_as_a_prefix(server, monkeypatch, name):
    monkeypatch.setenv("MISTRAL_API_KEY", "key-for-mistral")
    await Model(name, base_url=f"{server.url}/v1", price=Price(input=0, output=0)).send(ask())
    assert server.requests[0].model == name
    assert "key-for-mistral" not in str(server.requests[0].headers)
