"""Finds agents and workflows among the attributes of the user's modules."""

import sys
import tomllib
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tenuto.errors import ConfigError, TenutoError
from tenuto.runtime.definition import Definition
from tenuto.runtime.runnable import reachable
from tenuto.settings import settings


def app_modules(given: Sequence[str] = ()) -> list[str]:
    """From `--app`, else `TENUTO_APP`, else `app` under `[tool.tenuto]` in pyproject.toml."""
    names = list(given) or [settings().app or ",".join(_from_pyproject())]
    return [name.strip() for each in names for name in each.split(",") if name.strip()]


def find(target: str) -> Definition[Any]:
    """`MODULE:NAME`, where the name is the variable's or the definition's own."""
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
    """The modules' definitions and all that those may run, by kind and name."""
    named = [each for module in modules for each in _definitions(load_module(module)).values()]
    found: dict[tuple[str, str], Definition[Any]] = {}
    for definition in named:
        other = found.setdefault((definition.kind, definition.name), definition)
        if other is not definition:
            raise ConfigError(
                f"Two different {definition.kind}s are named {definition.name!r}, so a saved run "
                "could belong to either. Rename one, or start its variable with '_'."
            )
    for part in reachable(*named):
        if isinstance(part, Definition):
            found.setdefault((part.kind, part.name), part)
    return found


def load_module(name: str) -> ModuleType:
    """A dotted name, looked for in the working directory first, or the path of a .py file."""
    folder = Path.cwd()
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise ConfigError(f"There is no file {name}.")
        folder, name = Path(name).resolve().parent, Path(name).stem
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        return import_module(name)
    except TenutoError:
        raise
    except Exception as error:
        raise ConfigError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def _definitions(module: ModuleType) -> dict[str, Definition[Any]]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, Definition) and not name.startswith("_")
    }


def _from_pyproject() -> list[str]:
    file = Path("pyproject.toml")
    try:
        project = tomllib.loads(file.read_text("utf-8-sig")) if file.is_file() else {}
    except ValueError as error:
        raise ConfigError(f"Cannot read pyproject.toml: {error}") from None
    app = project.get("tool", {}).get("tenuto", {}).get("app", [])
    return [app] if isinstance(app, str) else list(app)
