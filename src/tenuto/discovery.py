"""Finds agents, workflows and schedules among the attributes of the user's modules."""

import contextlib
import re
import sys
import tomllib
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tenuto.errors import ConfigError, TenutoError
from tenuto.runs.definition import Definition
from tenuto.settings import nearest_pyproject, settings
from tenuto.workers.schedule import Schedule
from tenuto.workers.segments import catalog_of


def app_modules(given: Sequence[str] = ()) -> list[str]:
    """The modules that hold the application's agents and workflows.

    They are those `given` with `--app`, else `TENUTO_APP`, else `app` under `[tool.tenuto]` in the
    nearest pyproject.toml, whose modules are relative to its folder.
    """
    names = list(given) or [settings().app or ""]
    return _split(names) if any(names) else _from_pyproject()


def find(target: str) -> Definition[Any]:
    """The agent or workflow at `MODULE:NAME`, where NAME is its variable's name or its own."""
    module_name, _, name = target.rpartition(":")
    if not (module_name and name):
        raise ConfigError(f"Name an agent or workflow as MODULE:NAME, not {target!r}.")
    defined = _definitions(load_module(module_name))
    by_own_name = {definition.name: definition for definition in defined.values()}
    if found := defined.get(name) or by_own_name.get(name):
        return found
    known = ", ".join(defined) or "none"
    raise ConfigError(f"{module_name} has no agent or workflow {name!r}. It has: {known}.")


def catalog(modules: Sequence[str]) -> dict[tuple[str, str], Definition[Any]]:
    """By kind and name, the modules' agents and workflows and all that those may run."""
    named = [each for module in modules for each in _definitions(load_module(module)).values()]
    return catalog_of([*named, *(schedule.definition for schedule in schedules(modules))])


def schedules(modules: Sequence[str]) -> list[Schedule]:
    """The modules' schedules, each in a variable or in a variable's list, tuple, set or dict."""
    found: list[Schedule] = []
    for module in modules:
        for name, value in vars(load_module(module)).items():
            # Unlike `isinstance`, `type` does not set off a lazy object, such as Django's.
            kind = type(value)
            held = value.values() if issubclass(kind, dict) else value
            items = held if issubclass(kind, dict | list | tuple | set) else [value]
            if not name.startswith("_"):
                found += [item for item in items if issubclass(type(item), Schedule)]
    return found


def load_module(name: str) -> ModuleType:
    """Import a module by its dotted name, or by the path of its .py file.

    A name is looked for in the working directory, then beside the nearest pyproject.toml.
    """
    folders = [Path.cwd()]
    if pyproject := nearest_pyproject(Path.cwd()):
        folders.append(pyproject.parent)
        with contextlib.suppress(ConfigError):  # A command that names its module does not need it.
            if name in _from_pyproject():
                folders = [pyproject.parent]
    if not name.endswith(".py"):
        return _import(name, *folders)
    file = Path(name).resolve()
    if not file.is_file():
        raise ConfigError(f"There is no file {name}.")
    module = _import(file.stem, file.parent, *folders)
    if Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise ConfigError(f"Another module is already named {file.stem!r}. Rename {name}.")
    return module


def _import(name: str, *folders: Path) -> ModuleType:
    sys.path[:0] = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    try:
        return import_module(name)
    except Exception as error:
        kind = "" if isinstance(error, TenutoError) else f"{type(error).__name__}: "
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise ConfigError(f"Cannot import {name}{where}: {kind}{error}") from error


def _definitions(module: ModuleType) -> dict[str, Definition[Any]]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Definition) and not name.startswith("_")
    }


def _from_pyproject() -> list[str]:
    if (file := nearest_pyproject(Path.cwd())) is None:
        return []
    try:
        project = tomllib.loads(file.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {file}: {error}") from None
    app = project.get("tool", {}).get("tenuto", {}).get("app", [])
    modules = app if isinstance(app, list) else [app]
    if not all(isinstance(module, str) for module in modules):
        raise ConfigError("app under [tool.tenuto] must be a module's name, or a list of them.")
    return [str(file.parent / name) if name.endswith(".py") else name for name in _split(modules)]


def _split(names: Sequence[str]) -> list[str]:
    modules = (name.strip() for each in names for name in each.split(","))
    # MODULE:NAME is what other commands take, so people give it here too.
    return list(dict.fromkeys(re.sub(r":[\w-]+$", "", name) for name in modules if name))
