"""One of a server's tools."""

import base64
from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from mcp import MCPError, types
from pydantic import ValidationError
from pydantic_core import PydanticCustomError
from referencing import Registry

from tenuto.agents.tools.approvals import ApprovalPolicy
from tenuto.agents.tools.base import BaseTool, begin_side_effect
from tenuto.errors import TenutoError, ToolError
from tenuto.execution import Scope, call_user_code
from tenuto.mcp.connection import SharedConnection
from tenuto.messages import Attachment, ToolSpec

_NO_ANSWER = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT)
_NOT_RUN = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class NoAnswer(TenutoError):
    """A server did not say how a call ended."""


class MCPTool(BaseTool):
    def __init__(
        self,
        name: str,
        listed: types.Tool,
        connection: SharedConnection,
        approval: bool | Callable[..., Any],
        idempotent: bool,
    ) -> None:
        self.name = name
        self.spec = ToolSpec(name, listed.description or "", listed.input_schema)
        self.approval_policy = ApprovalPolicy(approval, name, None)
        self.idempotent = idempotent
        self._own_name = listed.name
        self._connection = connection

    def _validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        schema = self.spec.parameters
        # An empty registry, so that a server cannot have a `$ref` fetched.
        validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        if error := best_match(validator.iter_errors(arguments)):
            problem = PydanticCustomError("schema", "{why}", {"why": error.message[:300]})
            where = tuple(error.absolute_path)
            raise ValidationError.from_exception_data(
                self.name, [{"type": problem, "loc": where, "input": error.instance}]
            )
        return arguments

    async def invoke(
        self, scope: Scope, arguments: Any, values: dict[str, Any] | None = None
    ) -> Any:
        try:
            return await super().invoke(scope, arguments, values)
        except NoAnswer:
            # As after a crash: an idempotent tool runs again, and any other waits for a person.
            return await super().invoke(scope, arguments, values)

    async def _perform(self, scope: Scope, values: dict[str, Any]) -> Any:
        async with self._connection.use() as client:
            await begin_side_effect(scope)
            try:
                result = await call_user_code(scope, client.call_tool, self._own_name, values)
            except Exception as error:
                code = error.code if isinstance(error, MCPError) else types.CONNECTION_CLOSED
                if code in _NOT_RUN:
                    raise ToolError(str(error)) from None
                if code in _NO_ANSWER:
                    self._connection.discard(client)
                raise NoAnswer(f"The MCP tool {self.name} gave no result: {error}") from None
        if result.is_error:
            texts = (block.text for block in result.content if isinstance(block, types.TextContent))
            raise ToolError("\n".join(texts) or "The tool failed.")
        blocks = [_value(block) for block in result.content]
        return blocks[0] if len(blocks) == 1 else blocks or result.structured_content


def _value(block: types.ContentBlock) -> Any:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent):
        return Attachment(base64.b64decode(block.data), block.mime_type)
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        if isinstance(resource, types.TextResourceContents):
            return resource.text
        if (kind := resource.mime_type or "").startswith(("image/", "application/pdf")):
            return Attachment(base64.b64decode(resource.blob), kind)
    if isinstance(block, types.ResourceLink):
        return block.model_dump(mode="json", exclude_none=True)
    return f"[{block.type} content, which models cannot be shown]"
