import sys
from pathlib import Path

import pytest

from tenuto import ConfigError, configure
from tenuto.discovery import app_modules, catalog, find

SHOP = """
from tenuto import Agent
_hidden = Agent("clerk")
front = Agent("support", tools=[_hidden])
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("shop.py").write_text(SHOP)
    yield
    for name in "shop", "other":
        sys.modules.pop(name, None)


def test_a_definition_is_found_by_its_variable_its_name_or_its_file():
    assert find("shop:front") is find("shop:support") is find("./shop.py:front")


def test_the_catalog_holds_what_the_definitions_may_run():
    assert set(catalog(["shop"])) == {("agent", "support"), ("agent", "clerk")}


def test_two_definitions_with_one_name_are_refused():
    Path("other.py").write_text(SHOP)
    with pytest.raises(ConfigError, match="Two different agents"):
        catalog(["shop", "other"])


@pytest.mark.parametrize(
    ("file", "source", "target", "message"),
    [
        ("other.py", "", "other", "MODULE:NAME"),
        ("other.py", SHOP, "other:nobody", "It has: front"),
        ("other.py", "", "gone.py:x", "no file gone.py"),
        ("other.py", "\n1 / 0", "other:x", r"other.py, line 2\): ZeroDivisionError"),
        ("other.py", "import tenuto\ntenuto.Agent('a b')", "other:x", "line 2.*cannot be named"),
        ("json.py", SHOP, "json.py:front", "already named 'json'"),
    ],
)
def test_what_cannot_be_found_says_why(file, source, target, message):
    Path(file).write_text(source)
    with pytest.raises(ConfigError, match=message):
        find(target)


def test_the_option_wins_over_the_setting_and_that_over_pyproject():
    assert app_modules() == []
    Path("pyproject.toml").write_text("[tool.tenuto]\napp = 5")
    with pytest.raises(ConfigError, match="must be a module"):
        app_modules()
    Path("pyproject.toml").write_text('[tool.tenuto]\napp = ["a", "b"]')
    assert app_modules() == ["a", "b"]
    configure(app="c, d")
    assert app_modules() == ["c", "d"]
    assert app_modules(["e:agent", "f.py", "e"]) == ["e", "f.py"]


def test_a_file_that_pyproject_names_is_found_from_a_subfolder(monkeypatch):
    Path("pyproject.toml").write_text('[tool.tenuto]\napp = "shop.py:front"')
    Path("jobs").mkdir()
    monkeypatch.chdir("jobs")
    assert ("agent", "support") in catalog(app_modules())
