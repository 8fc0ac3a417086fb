"""An agent or workflow as another agent's tool."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model

from tenuto.agents.tools.approvals import Approval, ApprovalPolicy
from tenuto.agents.tools.base import BaseTool
from tenuto.checks import check_name
from tenuto.errors import BudgetExceeded, InputError, LimitReached, ToolError
from tenuto.execution.halts import NodeFailed
from tenuto.execution.runnable import Runnable
from tenuto.execution.scope import Scope
from tenuto.messages import ToolSpec
from tenuto.runs.definition import Definition
from tenuto.values import Codec, Saved

MAX_DEPTH = 8
"""How many agents may be inside one another."""

_OWN_LIMITS = (LimitReached.__name__, BudgetExceeded.__name__)


class Task(BaseModel):
    model_config = ConfigDict(extra="forbid")

    task: str = Field(min_length=1)


class _Arguments(dict[str, Any]):
    """A call's arguments as JSON data, which is what an approval predicate sees."""

    task: Saved
    """The child's input, validated once."""


class Delegate(BaseTool):
    """The child gets its task and nothing else. Use this to set a tool's options on it."""

    idempotent = True  # Its own nodes say how far it got.

    def __init__(
        self,
        child: Definition[Any],
        *,
        name: str | None = None,
        description: str | None = None,
        approval: Approval = False,
        alone: bool = False,
    ) -> None:
        self.child = child
        self.name = check_name(name or child.name, "A tool")
        typed = child.input_codec
        self._is_wrapped = typed is None or "properties" not in typed.schema
        if typed and self._is_wrapped:
            typed = Codec(create_model("Task", task=(typed.annotation, ...)))
        self._arguments: Codec[Any] = typed or _TASK
        description = (description or child.description) or (
            f"Delegate to the {child.name} {child.kind}. It sees nothing of this conversation, "
            "so give it a clear, self-contained task."
        )
        self.spec = ToolSpec(
            self.name, description, self._arguments.json_schema(names_required=True)
        )
        self.gate = ApprovalPolicy(approval, self.name, self.spec.parameters["properties"])
        self.alone = alone

    def parts(self) -> Mapping[str, Runnable]:
        return {self.child.name: self.child}

    def traits(self) -> tuple[Any, ...]:
        return self.name, self.child, self.gate.approval

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._with_task(self._arguments.read(arguments))

    def validate_objects(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._with_task(self._arguments.validate(arguments))

    def _with_task(self, valid: Any) -> _Arguments:
        values = _Arguments(self._arguments.dump(valid))
        try:
            values.task = self.child.save_input(valid.task if self._is_wrapped else valid)
        except InputError as error:
            raise ToolError(str(error)) from None
        return values

    async def perform(self, scope: Scope, values: dict[str, Any]) -> Any:
        child = self.child
        if scope.depth >= MAX_DEPTH:
            raise ToolError(f"Delegation stops at depth {MAX_DEPTH}. Answer without {child.name}.")
        assert isinstance(values, _Arguments)
        try:
            answer = await scope.enter(child.name, child, values.task, state=None)
        except InputError as error:
            raise ToolError(str(error)) from None
        except NodeFailed as failed:
            if failed.error["type"] in _OWN_LIMITS:
                raise ToolError(f"{child.name} gave no answer. {failed}") from None
            raise
        # Some results, such as an evaluation's, hold far more than a model needs to read.
        return answer.as_prompt() if hasattr(type(answer), "as_prompt") else answer


_TASK = Codec[Task](Task)
