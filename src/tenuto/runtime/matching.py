"""Finds the path of a nested call: that of its saved self, or else a new one."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection

from tenuto.errors import InputError
from tenuto.journal.blobs import Blob
from tenuto.journal.nodes import Node
from tenuto.journal.tree import join
from tenuto.runtime.halts import Changed
from tenuto.runtime.identity import Identity
from tenuto.runtime.shape import NESTED
from tenuto.settings import settings

_ADVICE = (
    "Code around a nested call runs again on replay: compute what varies in a tool or an earlier "
    "step, or name the call with step="
)


class Matcher:
    """Gives each saved call of one node to at most one of the calls that its code now makes.

    Args:
        parent: That node's path.
        saved: The calls of earlier walks.
        optional: The paths of those that the code need not make again.
    """

    def __init__(self, parent: str, saved: Collection[Node], optional: Collection[str]) -> None:
        self.claimed: set[str] = set()
        self._parent = parent
        self._optional = optional
        self._numbers: Counter[str] = Counter()
        self._unclaimed: dict[str, dict[Node, None]] = {}
        self._by_identity: dict[tuple[str, ...], list[Node]] = {}
        self._first_of: dict[tuple[str, ...], Identity] = {}
        self._lent: dict[tuple[str, ...], str] = {}
        self._has_waited: set[tuple[str, str]] = set()
        for call in saved:
            name, _, number = call.segment.partition(NESTED)
            if name:
                self._numbers[name] = max(self._numbers[name], int(number))
                self._unclaimed.setdefault(name, {})[call] = None
                self._by_identity.setdefault(_key_of(call), []).append(call)

    def by_step(self, step: str) -> str:
        path = join(self._parent, NESTED + step)
        if path in self.claimed:
            raise InputError(f"Two calls here have step={step!r}. Give each its own name.")
        self.claimed.add(path)
        return path

    def check_distinct(self, call: Identity) -> None:
        """Refuse a call that a replay could not tell from an earlier one that differs from it."""
        key = (call.name, *call.saved[:3])
        if not call.is_like(self._first_of.setdefault(key, call)):
            raise InputError(
                f"Two calls to {call.name!r} here have the same input, and differ in their deps, "
                "definition or context in a way that is not saved. A replay could give each the "
                "other's result. Give each a step= of its own or, for a tool, a name= of its own."
            )
        if path := self._lent.get(key):
            raise Changed(f"{path!r} was taken for another call with the same input. {_ADVICE}")

    def find(self, call: Identity) -> str | None:
        return self._claim((call.name, *call.saved[:3]))

    async def find_or_add(self, call: Identity, input: Blob, check: Callable[[], None]) -> str:
        """For a call that `find` does not know. `check` raises if the walk is to go no further.

        It is new only if the saved calls of its name all turn up as well. Otherwise it is one of
        them in another form, and to run it could repeat a side effect.
        """
        if path := self._claim((call.name, Blob.of(input.value).hash)):
            return path
        left, give_up = 0, 0.0
        while missing := [n for n in self._unclaimed.get(call.name, ()) if self._is_due(n)]:
            check()
            if len(missing) != left:
                left, give_up = len(missing), time.monotonic() + settings().match_seconds
            is_late = time.monotonic() > give_up
            if path := self._adopt(call, missing, has_waited=is_late):
                return path
            if is_late:
                is_same = any(_saved(each)[:1] == [call.input] for each in missing)
                other = "deps than it is now" if is_same else "input than it is now"
                raise Changed(f"{missing[0].path!r} was called with other {other}. {_ADVICE}")
            await asyncio.sleep(0.01)
        if path := self._adopt(call, self._unclaimed.get(call.name, ()), has_waited=False):
            return path
        check()
        self._numbers[call.name] += 1
        path = join(self._parent, f"{call.name}{NESTED}{self._numbers[call.name]}")
        self.claimed.add(path)
        return path

    def _is_due(self, call: Node) -> bool:
        return call.path not in self._optional

    def _adopt(self, call: Identity, among: Collection[Node], *, has_waited: bool) -> str | None:
        """The saved call from before an edit to its agent, or with an earlier clock reading."""
        alike = [each for each in among if _saved(each)[1::2] == [call.deps, call.timeless]]
        definitions = {_saved(each)[2] for each in alike}
        if len(definitions) != 1:
            return None
        change = definitions.pop(), call.definition
        if not (has_waited or change in self._has_waited or not any(map(self._is_due, alike))):
            return None
        self._has_waited.add(change)
        key = _key_of(alike[0])
        path = self._claim(key)
        if path and not self._by_identity[key]:
            self._lent[key] = path
        return path

    def _claim(self, key: tuple[str, ...]) -> str | None:
        if not (calls := self._by_identity.get(key)):
            return None
        call = calls.pop(0)
        del self._unclaimed[key[0]][call]
        self.claimed.add(call.path)
        return call.path


def _saved(call: Node) -> list[str]:
    return list(call.noted("identity") or ())


def _key_of(call: Node) -> tuple[str, ...]:
    """A call that was saved with no identity goes by its plain input alone."""
    return call.name, *(_saved(call)[:3] or [call.input.hash if call.input else ""])
