"""A `respond` function that gives any request a plausible, valid reply."""

import math
from typing import Any

from tests.support.provider_server import Say, Seen

_FORMATS = {
    "date": "2030-01-15",
    "date-time": "2030-01-15T09:30:00Z",
    "duration": "PT1H",
    "email": "someone@example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "time": "09:30:00",
    "uri": "https://example.com/",
    "uuid": "12345678-1234-4234-8234-123456789abc",
    "uuid4": "12345678-1234-4234-8234-123456789abc",
}
_DEEPEST = 6
"""Past this, recursive schemas get only what they require."""


def respond(seen: Seen) -> Say:
    """Calls each offered tool once, and then answers."""
    called = {call.name for message in seen.messages for call in message.calls}
    fresh = [name for name in seen.tools if name not in called]
    if fresh and seen.tools_allowed:
        return Say(calls=[(name, example_of(seen.schemas[name])) for name in fresh])
    if seen.output_schema:
        return Say(output=example_of(seen.output_schema))
    return Say("Here is a plausible answer.")


def example_of(schema: dict[str, Any]) -> Any:
    """A value that fits a JSON Schema. Of a `pattern`, only `examples` can tell it."""
    return _example(schema, schema, 0)


def _example(schema: Any, root: dict[str, Any], depth: int) -> Any:
    if not isinstance(schema, dict):
        return "example"
    if "$ref" in schema:
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = target[key]
        return _example(target, root, depth)
    if "const" in schema:
        return schema["const"]
    if listed := schema.get("enum") or schema.get("examples"):
        return listed[0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        plainest_first = sorted(options, key=lambda o: (o.get("type") != "null", "$ref" in o))
        fullest_first = sorted(options, key=lambda o: o.get("type") == "null")
        return _example((plainest_first if depth > _DEEPEST else fullest_first)[0], root, depth)
    kind = schema.get("type", "object" if "properties" in schema else "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return _object(schema, root, depth + 1)
        case "array":
            return _array(schema, root, depth + 1)
        case "integer" | "number" as numeric:
            return _number(schema, is_whole=numeric == "integer")
        case "boolean":
            return True
        case "null":
            return None
    return _string(schema)


def _object(schema: dict[str, Any], root: dict[str, Any], depth: int) -> dict[str, Any]:
    properties = schema.get("properties", {})
    names = schema.get("required", []) if depth > _DEEPEST else properties
    return {name: _example(properties.get(name), root, depth) for name in names}


def _array(schema: dict[str, Any], root: dict[str, Any], depth: int) -> list[Any]:
    if "prefixItems" in schema:
        return [_example(item, root, depth) for item in schema["prefixItems"]]
    usual = 0 if depth > _DEEPEST else 1 if schema.get("uniqueItems") else 2
    length = min(max(usual, schema.get("minItems", 0)), schema.get("maxItems", math.inf))
    return [_example(schema.get("items"), root, depth) for _ in range(length)]


def _number(schema: dict[str, Any], *, is_whole: bool) -> float:
    above, below = schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum")
    if not is_whole and above is not None and (top := schema.get("maximum", below)) is not None:
        return (above + top) / 2
    low = schema.get("minimum", -math.inf if above is None else math.floor(above) + 1)
    high = schema.get("maximum", math.inf if below is None else math.ceil(below) - 1)
    value = max(min(1, high), low)
    step = schema.get("multipleOf")
    return math.ceil(value / step) * step if step else value


def _string(schema: dict[str, Any]) -> str:
    if known := _FORMATS.get(schema.get("format", "")):
        return known
    return "example".ljust(schema.get("minLength", 0), "s")[: schema.get("maxLength")]
