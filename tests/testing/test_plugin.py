"""The plugin, in a project that has merely installed Tenuto."""

pytest_plugins = ["pytester"]

SUITE = """
import contextlib, sys
import pytest

def test_unrelated():
    assert not {"sqlalchemy", "tenuto.testing", "tenuto.api"} & sys.modules.keys()

def ask():
    from tenuto import Agent
    return Agent("clerk", model="ollama:llama3").run_sync("Hi", id="same")

@pytest.mark.parametrize("reply", ["One.", "Two."])
def test_scripted(fake, reply):
    fake("clerk", reply)
    assert ask().output == reply

def test_unscripted():
    ask()

def test_broken_step():
    from tenuto import Workflow

    def divide() -> float:
        return 1 / 0

    Workflow("sums").step(divide).run_sync()

def test_swallowed():
    with contextlib.suppress(Exception):
        ask()

@pytest.mark.allow_model_requests
def test_allowed():
    assert ask().output == "Hello."

class TestWithItsOwnFake:
    @pytest.fixture
    def fake(self):
        return "Faker"

    def test_still_scripted(self, fake, tenuto_fake):
        tenuto_fake("clerk", fake)
        assert ask().output == "Faker"

    def test_still_guarded(self, fake):
        ask()
"""


def test_it_isolates_and_guards_every_test_and_is_otherwise_unseen(server, pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("-p", "tenuto", "-rf", "--strict-markers")
    result.assert_outcomes(passed=5, failed=4, errors=0, warnings=0)
    failed = ["unscripted", "broken_step", "swallowed", "still_guarded"]
    result.stdout.fnmatch_lines([f"FAILED *test_{name}*" for name in failed])
    result.stdout.fnmatch_lines(["*'clerk' would call a real model*"])
    result.stdout.fnmatch_lines([">*return 1 / 0", '>*Workflow("sums")*'])
    result.stdout.no_fnmatch_line("*runtime?scope.py*")
    assert len(server.requests) == 1
    assert not (pytester.path / ".tenuto").exists()
