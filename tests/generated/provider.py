"""The model: it says what the plain evaluation scripted, in the form that it is asked for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from tests.generated.values import fields_of
from tests.support.provider_server import Say, Seen


class Turn(NamedTuple):
    calls: list[tuple[str, dict[str, str]]]
    answer: Any = None


def question(instructions: str, prompt: str, results: Sequence[str]) -> str:
    """One line that tells a request from every other."""
    return " / ".join([instructions.partition("\n")[0], prompt, *results])


def question_in(seen: Seen) -> str:
    return question(seen.instructions, seen.prompt, [each.content for each in seen.tool_results])


def reply(seen: Seen, turn: Turn, delay: float) -> Say:
    # The reasoning lets `run.reasoning` say which calls are saved. A reply that costs nearly its
    # whole hold leaves no slack in which a call could slip past the cap unnoticed.
    say = Say(calls=turn.calls, reasoning=question_in(seen), output_tokens=1990, delay=delay)
    if turn.calls:
        return say
    if (schema := seen.output_schema) is None:
        say.text = turn.answer
    else:
        is_wrapped = list(schema.get("properties", ())) == ["result"]
        say.output = _as_json(
            {"result": turn.answer} if is_wrapped else turn.answer, schema, schema
        )
    return say


def _as_json(value: Any, schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """Follows the schema, which may ask for a union's member by name."""

    def resolved(part: dict[str, Any]) -> dict[str, Any]:
        return root["$defs"][part["$ref"].rpartition("/")[2]] if "$ref" in part else part

    schema, name = resolved(schema), type(value).__name__
    for option in map(resolved, schema.get("anyOf") or schema.get("oneOf") or ()):
        if name in option.get("properties", ()):
            return _as_json({name: value}, option, root)
    named = value if isinstance(value, dict) else fields_of(value)
    if named is not None:
        parts = schema.get("properties", {})
        return {key: _as_json(each, parts.get(key, {}), root) for key, each in named.items()}
    if isinstance(value, list):
        return [_as_json(each, schema.get("items", {}), root) for each in value]
    return to_jsonable_python(value)
