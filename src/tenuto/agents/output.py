"""Reading an agent's answer out of a reply."""

from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, ValidationError, create_model

from tenuto.agents import sloppy_json
from tenuto.errors import ConfigError
from tenuto.messages import OUTPUT_TOOL, Message, Prompt, Reply, ToolResult
from tenuto.values import Codec, explain
from tenuto.values.comparing import difference

WRAPPER = "FinalAnswer"
"""The title of the object around an output type that is not itself one."""


class BadReply(Exception):
    """Its message tells the model what to put right."""


class Output:
    """An agent's output type: the schema that a model is sent, and how its answer is read."""

    def __init__(self, annotation: Any, agent: str) -> None:
        self.codec: Codec[Any] = Codec(annotation)
        self.is_text = annotation is str
        try:
            schema = {} if self.is_text else self.codec.schema
        except PydanticUserError:
            raise ConfigError(
                f"The output of {agent!r} must be a type that Pydantic can read from JSON, "
                f"not {annotation!r}."
            ) from None
        # Providers take only an object with named fields.
        self._is_wrapped = "properties" not in schema

    @cached_property
    def _sent(self) -> Codec[Any]:
        if self._is_wrapped:
            return Codec(create_model(WRAPPER, result=(self.codec.annotation, ...)))
        return self.codec

    @cached_property
    def schema(self) -> dict[str, Any] | None:
        return None if self.is_text else self._sent.json_schema(names_required=True)

    @cached_property
    def _readable(self) -> dict[str, Any] | None:
        """The schema of what is read, which may lack its wrapper."""
        if not (self._is_wrapped and (schema := self.schema)):
            return self.schema
        return {"anyOf": [schema, schema["properties"]["result"]], "$defs": schema.get("$defs")}

    def is_answer(self, call_name: str) -> bool:
        return call_name == OUTPUT_TOOL and not self.is_text

    def read(self, reply: Reply) -> Any:
        answers = [call.arguments for call in reply.tool_calls if self.is_answer(call.name)]
        usable_text = self.is_text and reply.text.strip() and not reply.tool_calls
        if reply.finish == "length" and not usable_text:
            raise BadReply("Your reply was cut off at the token limit. Be briefer.")
        if reply.tool_calls and not answers:
            raise BadReply("You cannot call tools now. Give your answer.")
        if not (answers or reply.text.strip()):
            raise BadReply("Your reply was empty. Give your answer.")
        if self.is_text:
            return reply.text
        first, *others = map(self._parse, dict.fromkeys(answers or [reply.text]))
        if any(difference(first, other) is not None for other in others):
            raise BadReply("You gave answers that differ. Give one.")
        return first

    def _parse(self, text: str) -> Any:
        try:
            value = self._read(sloppy_json.parse(text.strip() or "{}", self._readable))
        except ValidationError as error:
            raise BadReply(f"Your answer is not valid: {explain(error)}.") from None
        except (ValueError, RecursionError):
            raise BadReply("Your answer is not JSON that fits the schema.") from None
        return value.result if self._is_wrapped else value

    def _read(self, data: Any) -> Any:
        """Data that is valid as it stands is never decoded further."""
        try:
            return self._sent.read(data)
        except ValidationError:
            schema = self.schema or {}
            decoded = sloppy_json.decode_strings(data, schema)
            if self._is_wrapped and not isinstance(decoded, dict):
                decoded = sloppy_json.decode_strings({"result": decoded}, schema)
            elif (
                self._is_wrapped
                and isinstance(data, str)
                and sloppy_json.allows_text(schema, "result")
            ):
                raise  # It may be the text itself, or the wrapper encoded twice.
            if decoded == data:
                raise
        return self._sent.read(decoded)


def correction(reply: Reply, problem: BadReply) -> list[Message]:
    """Tells the model what was wrong. Providers want a result for every call, run or not."""
    if reply.tool_calls:
        return [ToolResult(call.id, call.name, str(problem), True) for call in reply.tool_calls]
    return [Prompt((str(problem),), is_from_loop=True)]
