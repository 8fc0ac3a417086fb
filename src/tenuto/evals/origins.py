"""Whose code a module is: the user's own, which is read closely, or an installed package's."""

import sys
import sysconfig
from functools import cache
from hashlib import blake2b
from importlib.util import find_spec
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def is_users(module: str) -> bool:
    if _is_given(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is None or not (_package_of(file) or _is_standard(file))


def installed_source(module: str) -> bytes | None:
    """A digest of the whole package, since the user's own application may be installed too."""
    file = getattr(sys.modules.get(module), "__file__", None)
    package = _package_of(file) if file and not _is_given(module) else None
    return _installed_digest(package) if package else None


def importable_source(module: str, within: str | None) -> bytes | None:
    """What a function imports as it runs may not be loaded yet, so its files stand for it."""
    try:
        spec = find_spec(module, within)
    except (ImportError, ValueError):
        return None
    if not (spec and spec.origin and spec.has_location) or _is_given(spec.name):
        return None
    if package := _package_of(spec.origin):
        return _installed_digest(package)
    file = Path(spec.origin)
    return _digest(file.parent if spec.submodule_search_locations else file)


def _is_given(module: str) -> bool:
    """Python's or Tenuto's. A script of the user's may share a name with one of Python's."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package == "tenuto"
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or _is_standard(file)


@cache
def _is_standard(file: str) -> bool:
    return Path(file).is_relative_to(_STANDARD_LIBRARY)


@cache
def _package_of(file: str) -> Path | None:
    path = Path(file)
    folders = ("site-packages", "dist-packages")
    return next((each for each in (path, *path.parents) if each.parent.name in folders), None)


def _digest(path: Path) -> bytes:
    digest = blake2b(digest_size=16)
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
        digest.update(file.read_bytes())
    return digest.digest()


_installed_digest = cache(_digest)
