"""Comparing an input that is given again, whose hidden state may be new each time it is built."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tenuto.values.traits import is_transient, names_a_party


class Hidden(NamedTuple):
    """One value in a record's hidden state."""

    names: tuple[str, ...]
    """The record's attribute, and then the keys and fields that lead to the value."""
    tagged: Any
    is_generated: bool
    """Whether it comes from a `default_factory`."""

    @property
    def is_transient(self) -> bool:
        return any(map(is_transient, self.names))

    @property
    def names_a_party(self) -> bool:
        return any(map(names_a_party, self.names)) and not self.is_transient

    @property
    def is_incidental(self) -> bool:
        """Whether it is a time, a cache or a fresh id, and so no part of what was asked for."""
        is_time = type(self.tagged) is float or _tag_of(self.tagged) == "$datetime"
        is_cache = any("cache" in name for name in self.names)
        is_fresh = self.is_transient or self.is_generated or is_time
        return is_cache or (is_fresh and not self.names_a_party)


def split(tagged: Any) -> tuple[Any, list[Hidden]]:
    """Tagged JSON without its records' hidden state, and that state."""
    hidden: list[Hidden] = []

    def shown(part: Any) -> Any:
        match part:
            case {"$record": [label, dict(content), dict(notes)]}:
                names = notes.get("hidden", ())
                state = {name: content[name] for name in names} | notes.get("private", {})
                for name, item in state.items():
                    hidden.extend(_leaves(item, (name,), name in notes.get("generated", ())))
                fields = {name: item for name, item in content.items() if name not in names}
                parts = [fields, notes.get("extra"), notes.get("unset")]
                return {"$record": [label, *shown(parts)]}
            case dict():
                return {key: shown(item) for key, item in part.items()}
            case list():
                return list(map(shown, part))
        return part

    return shown(tagged), hidden


def is_same_input(first: Any, second: Any) -> bool:
    """For the tagged JSON of two inputs to a run with one id."""

    def essential(tagged: Any) -> Any:
        shown, hidden = split(tagged)
        return shown, [(each.names, each.tagged) for each in hidden if not each.is_incidental]

    return bool(essential(first) == essential(second))


def _leaves(tagged: Any, names: tuple[str, ...], is_generated: bool = False) -> Iterator[Hidden]:
    match tagged:
        case {"$record": [_, dict(content), dict(notes)]}:
            for name, item in (content | notes.get("private", {}) | notes.get("extra", {})).items():
                yield from _leaves(item, (*names, name), name in notes.get("generated", ()))
        case dict() if _tag_of(tagged) is None:
            for name, item in tagged.items():
                yield from _leaves(item, (*names, name))
        case list():
            for item in tagged:
                yield from _leaves(item, names)
        case _:
            yield Hidden(names, tagged, is_generated)


def _tag_of(tagged: Any) -> str | None:
    key = next(iter(tagged), "") if type(tagged) is dict else ""
    return key if key.startswith("$") else None
