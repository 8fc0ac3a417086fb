"""pyproject.toml declares and bounds every package that the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def requirements():
    """What a user can install with Tenuto, so without the dev extra."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name != "dev"]
    found = [Requirement(line) for lines in [project["dependencies"], *extras] for line in lines]
    return [requirement for requirement in found if requirement.name != "tenuto"]


def imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=module)],
            ):
                yield module


def test_every_imported_package_is_declared():
    declared = {canonicalize_name(requirement.name) for requirement in requirements()}
    available = {"tenuto", *sys.stdlib_module_names} | {
        package
        for package, distributions in packages_distributions().items()
        if declared & set(map(canonicalize_name, distributions))
    }

    undeclared = [
        f"{file.relative_to(ROOT)} imports {module}"
        for file in (ROOT / "src").rglob("*.py")
        for module in imported_modules(file)
        if module.partition(".")[0] not in available
    ]

    assert undeclared == []


def test_every_requirement_has_a_lower_and_an_upper_bound():
    unbounded = [
        str(requirement)
        for requirement in requirements()
        if not {">=", "<"} <= {bound.operator for bound in requirement.specifier}
    ]

    assert unbounded == []
