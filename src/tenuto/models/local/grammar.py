"""The grammar that a reply must follow.

Where tools are listed, a reply is one call or an answer, and its first word says which:

    Tool: lookup_order {"order_id": 4471}
    Answer: It shipped on Monday.

That needs nothing from the model's chat template, and an answer streams with no unescaping.
"""

import json
import re
from typing import Any

from tenuto.messages import Request

CALL = "Tool:"
ANSWER = "Answer:"

# Fixed separators leave no whitespace to spend tokens on. `lenient` passes over the keywords that
# a grammar cannot express, which validation still checks afterwards.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,
}
_LARGEST_INTEGER = 2**53 - 1
_BEYOND_A_GRAMMAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # Look-around and back-references.
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def grammar_for(request: Request) -> str | None:
    """In llguidance's dialect of Lark, or None where any text will do."""
    answer = r"/\S(?s:.*)/" if request.output is None else _json(request.output)
    if not request.tools:
        return None if request.output is None else f"start: {answer}"
    choices = {"answer": (ANSWER, answer)}
    for index, tool in enumerate(request.tools if request.allow_tools else ()):
        choices[f"tool{index}"] = (f"{CALL} {tool.name}", _json(tool.parameters))
    start = " | ".join(f"{json.dumps(head + ' ')} {rule}" for rule, (head, _) in choices.items())
    return "\n".join([f"start: {start}", *(f"{r}: {body}" for r, (_, body) in choices.items())])


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps({**_tighten(schema), "x-guidance": _JSON_STYLE})


def _tighten(schema: Any) -> Any:
    """Close the gaps in which a weak model runs on, and drop what would not compile."""
    if isinstance(schema, list):
        return [_tighten(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    tight = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            tight[key] = _tighten(value)
        elif key in _HOLD_NAMED_SCHEMAS:
            tight[key] = {name: _tighten(item) for name, item in value.items()}
    if "properties" in schema and "allOf" not in schema:
        tight.setdefault("additionalProperties", False)
    if schema.get("type") == "integer" and not schema.keys() & {"enum", "const"}:
        tight.setdefault("minimum", -_LARGEST_INTEGER)
        tight.setdefault("maximum", _LARGEST_INTEGER)
    if _BEYOND_A_GRAMMAR.search(schema.get("pattern", "")):
        del tight["pattern"]
    return tight
