"""Which database a process uses, wherever it starts and wherever it goes."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from tenuto import Workflow, configure
from tests.support.processes import ROOT

echo = Workflow("echo").step(lambda state: state.input)

SCRIPT = """
import multiprocessing, os, sys
from tenuto import Workflow, configure, runs

echo = Workflow("echo").step(lambda state: state.input)
if sys.argv[1:]:
    configure(database_url=sys.argv[1])

def work():
    os.chdir(os.environ["AWAY"])
    echo.run_sync(1)

if __name__ == "__main__":
    os.chdir(os.environ["AWAY"])
    for method in os.environ["METHODS"].split():
        child = multiprocessing.get_context(method).Process(target=work)
        child.start()
        child.join()
    configure(retry_seconds=1)
    work()
    print(len(runs.list_sync()))
"""


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of a project, with no database named."""
    for folder in "shop/jobs", "away":
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "shop/pyproject.toml").write_text('[tool.tenuto]\napp = "flows"')
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(folder, *arguments, **variables):
        env = {**os.environ, "TENUTO_DATABASE_URL": "", "METHODS": "", **variables}
        env |= {"AWAY": str(tmp_path / "away"), "PYTHONPATH": str(ROOT / "src")}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path / folder, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    return run


@pytest.mark.parametrize(
    ("folder", "arguments", "variables", "file"),
    [
        ("shop/jobs", [], {"METHODS": "fork spawn"}, "shop/.tenuto/tenuto.db"),
        ("shop/jobs", ["sqlite:///own.db"], {"METHODS": "forkserver"}, "shop/jobs/own.db"),
        ("shop/jobs", [], {"TENUTO_DATABASE_URL": "sqlite:///env.db"}, "shop/jobs/env.db"),
        (".", [], {}, ".tenuto/tenuto.db"),
    ],
    ids=["project", "configured", "variable", "no project"],
)
def test_a_process_and_its_children_keep_one_database_through_a_chdir(
    python, tmp_path, folder, arguments, variables, file
):
    seen = python(folder, tmp_path / "script.py", *arguments, **variables)
    assert int(seen) == 1 + len(variables.get("METHODS", "").split())
    assert list(tmp_path.rglob("*.db")) == [tmp_path / file]


@pytest.mark.parametrize(
    ("url", "file"), [("", "shop/.tenuto/tenuto.db"), ("sqlite:///env.db", "shop/jobs/env.db")]
)
def test_a_bare_import_fixes_the_folder_and_loads_nothing(python, tmp_path, url, file):
    script = """
import os, sys, tenuto
print([name for name in sys.modules if name.startswith(("tenuto.", "pydantic"))])
os.chdir(os.environ["AWAY"])
tenuto.Workflow("echo").step(lambda state: state.input).run_sync(1)
"""
    assert python("shop/jobs", "-c", script, TENUTO_DATABASE_URL=url) == "[]\n"
    assert list(tmp_path.rglob("*.db")) == [tmp_path / file]


def test_a_folder_that_already_has_a_database_keeps_it(python, tmp_path):
    (tmp_path / "shop/jobs/.tenuto").mkdir()
    python("shop/jobs", tmp_path / "script.py")
    assert list(tmp_path.rglob("*.db")) == [tmp_path / "shop/jobs/.tenuto/tenuto.db"]


def test_commands_in_a_subfolder_find_the_projects_runs_and_modules(python, tmp_path):
    source = "from tenuto import Workflow\ngate = Workflow('gate').await_human('ok')\n"
    (tmp_path / "shop/flows.py").write_text(source)
    (tmp_path / "shop/jobs/flows.py").write_text("raise SystemExit('The wrong module.')")
    python("shop", "-c", "import flows; flows.gate.run_sync(id='r1')")
    # -P, because the installed command does not put the working directory on the path either.
    answered = python("shop/jobs", "-P", "-m", "tenuto", "resume", "r1", "true", "--json")
    assert '"status": "completed"' in answered


def run_once():
    echo.run_sync(1)


def test_a_spawned_child_gets_what_its_parent_configured(tmp_path):
    configure(database_url=f"sqlite:///{tmp_path}/chosen.db")
    child = multiprocessing.get_context("spawn").Process(target=run_once)
    child.start()
    child.join()
    assert (child.exitcode, (tmp_path / "chosen.db").exists()) == (0, True)
