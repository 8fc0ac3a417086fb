"""Credentials reach no error, log or database file."""

import logging
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from pydantic import BaseModel

from tenuto import Agent, DatabaseError, Model, RunFailed, ToolError, Workflow, conversations, prune
from tenuto.journal.database import close_all, database
from tenuto.journal.db import sqlite
from tenuto.redaction import is_secret_name
from tenuto.testing import FakeModel, call
from tests.support.provider_server import Reject

SECRET_NAMES = """
password DB_PASSWORD PGPASSWORD MYSQL_PWD SMTP_PASS api_key apiKey APIKEY X-Api-Key token HF_TOKEN
refreshToken secret client_secret AWS_SECRET_ACCESS_KEY SECRET_KEY_BASE dsn SENTRY_DSN Authorization
Cookie private_key credentials API_KEY_2 API_KEY_PROD auth DEVELOPER_TOKEN
"""
ORDINARY_NAMES = """
PWD OLDPWD TOKENIZERS_PARALLELISM max_tokens token_limit next_page_token sort_key key author
SSH_AUTH_SOCK PASSWORD_FILE secretary passenger bypass keyboard tenant_id
"""


def test_a_credentials_name_is_known_in_any_spelling():
    assert [name for name in SECRET_NAMES.split() if not is_secret_name(name)] == []
    assert [name for name in ORDINARY_NAMES.split() if is_secret_name(name)] == []


def files():
    """Read by another process: closing the file in this one would drop SQLite's locks."""
    command = ["sh", "-c", 'cat "$0"*', database().url.database]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode("latin-1")


async def failure_quoting(text):
    def connect():
        raise ConnectionError(text)

    with pytest.raises(RunFailed) as failed:
        await Workflow("sync").step(connect).run()
    return str(failed.value)


async def test_what_an_exception_quotes_reaches_no_error_log_model_or_file(
    monkeypatch, caplog, fake
):
    caplog.set_level(logging.DEBUG, "tenuto")
    variables = {
        "DB_PASSWORD": "leak a/b@c",
        "AWS_SECRET_ACCESS_KEY": "/leak+wJalrXUtnFEMI",
        "STRIPE_KEY": "sk_live_leak_51Habcdef",
        "SMTP_PASS": "leak42",
        "CACHE_URL": "redis://:leakfromurl@cache/0",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    quoted = [
        *variables.values(),
        "encoded as leak%20a%2Fb%40c and alone as leakfromurl",
        "amqp://guest:leak@broker/jobs",
        "host=db password=leak2026x",
        "url=https://api.test/v1?page=2&api_key=leak00aa11",
        str({"Authorization": "Bearer leakbearer", "X-Api-Key": "leak1234key"}),
    ]
    text = " | ".join(quoted)

    def look_up(*_) -> str:
        raise ConnectionError(text)

    def look() -> str:
        return look_up()

    model = fake("clerk", call(look), "It failed.")
    with pytest.raises(RunFailed) as failed:
        await Agent("clerk", tools=[look], hooks=[look_up]).run("Go")
    error = await failure_quoting(text)

    assert "amqp://guest:[redacted]@broker/jobs" in error
    assert "A hook failed" in caplog.text
    everything = f"{error} {failed.value} {caplog.text} {model.requests} {files()}"
    assert re.findall(".{20}leak.{20}", everything) == []


async def test_ordinary_text_is_left_as_it_is(monkeypatch, tmp_path):
    variables = {
        "PWD": "/srv/shop/releases",
        "TOKENIZERS_PARALLELISM": "disabled-by-us",
        "POSTGRES_PASSWORD": "postgres",
        "SORT_KEY": "customer_created_at",
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    text = (
        f"{variables} postgresql://db:5432/shop http://localhost:8000?to=ana@shop.test "
        "Unexpected token: identifier, max_tokens=100000000, password=settings.password "
        "Invalid token: token expired. https://registry:8443/@shop/ui@2 http://[::1]:80/a@b "
        "postgresql://db:5432/shop?user=ana@shop"
    )
    assert text in await failure_quoting(text)


@pytest.mark.parametrize("password", ["leak/cd+leak", "leak#kL9leak", "leak?leak", "12/leak+leak"])
async def test_a_urls_password_may_hold_what_would_end_its_host(monkeypatch, password):
    assert "mysql://root:[redacted]@db/x" in await failure_quoting(f"mysql://root:{password}@db/x")
    monkeypatch.setenv("CACHE_URL", f"redis://:{password}@cache:6379")
    assert "tried [redacted] twice" in await failure_quoting(f"tried {password} twice")
    assert "leak" not in files()


class Login(BaseModel):
    port: int


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"port": f"leak-{'4f9a' * 20}-leak"}, "[redacted]"),
        ({"host": "db.internal.example.com", "password": "leak-2026-is-a-leak"}, "[redacted]"),
        ({"port": "eighty..."}, "'eighty...'"),
    ],
)
async def test_the_ends_of_an_input_that_pydantic_shortened_are_not_saved(given, shown):
    with pytest.raises(RunFailed, match=re.escape(f"input_value={shown}, input_type")):
        await Workflow("sync").step(lambda: Login(**given), name="connect").run()
    assert "leak" not in files()


async def test_a_model_gets_a_tools_result_whole_and_its_error_without_real_secrets(monkeypatch):
    monkeypatch.setenv("WORDPRESS_DB_PASSWORD", "wordpress")
    monkeypatch.setenv("DB_PASSWORD", "s3cret-2026")
    ordinary = "wordpress says: prior authorization: PA-2024-88123, boarding_pass=LH441-23A"

    def read() -> str:
        return f"{ordinary} s3cret-2026"

    def write() -> str:
        raise ToolError(f"{ordinary} s3cret-2026 amqp://guest:hidden@broker")

    model = FakeModel(call(read), call(write), "Done.")
    await Agent("clerk", model=model, tools=[read, write]).run("Go")
    assert [request.messages[-1].content for request in model.requests[1:]] == [
        f"{ordinary} s3cret-2026",
        f"{ordinary} [redacted] amqp://guest:[redacted]@broker",
    ]


async def test_a_secret_header_that_a_server_repeats_is_masked(server):
    server.respond = lambda seen: Reject(401, message="Neither leak-gateway nor leak-session.")
    headers = {"X-Gateway-Auth": "Bearer leak-gateway", "Cookie": "id=leak-session; theme=dark"}
    model = Model("anthropic:claude-haiku-4-5", options={"extra_headers": headers})
    with pytest.raises(RunFailed, match=r"Neither \[redacted\] nor \[redacted\]"):
        await Agent("clerk", model=model).run("Go")
    assert "leak" not in files()


parrot = Agent("parrot", model=FakeModel(lambda request: f"Noted: {request.messages[-1].text}"))


@contextmanager
def another_program(statement):
    """Keeps the database open, after running this."""
    script = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.executescript(sys.argv[2])"
    command = [sys.executable, "-c", f"{script}; print(flush=True); sys.stdin.read()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, database().url.database, statement], **pipes) as other:
        other.stdout.readline()
        yield


async def test_deleted_text_is_in_no_file_while_processes_keep_it_open():
    dice, names = random.Random(1), [f"user{n}x" for n in range(12)]
    for name in names:
        await parrot.run(f"card-{name} " * dice.randint(1, 900), conversation=name)
    await parrot.run("card-alone")
    with another_program("SELECT * FROM tenuto_runs"):
        for name in dice.sample(names, 4):
            assert f"card-{name}" in files()
            await conversations.delete(name)
            assert f"card-{name}" not in files()
        await prune(0)
        assert "card-" not in files()


async def test_copies_that_earlier_writes_left_in_free_space_are_erased_too():
    await parrot.run("card-4111 " * 50_000, conversation="ana")
    close_all()
    with closing(sqlite3.connect(database().url.database)) as old:
        # The default in most builds of SQLite, and so for Tenuto 0.1.0.
        old.execute("PRAGMA secure_delete = OFF")
        old.executescript("CREATE TABLE moved AS SELECT * FROM tenuto_blobs; DROP TABLE moved")
    await conversations.delete("ana")
    assert "card-4111" not in files()


async def test_a_delete_that_a_reader_keeps_from_erasing_says_so_and_can_be_repeated(monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.3)
    await parrot.run("card-4111", conversation="ana")
    with (
        another_program("BEGIN; SELECT * FROM tenuto_runs"),
        pytest.raises(DatabaseError, match="text may still be in"),
    ):
        await conversations.delete("ana")
    await conversations.delete("ana")
    assert "card-4111" not in files()
