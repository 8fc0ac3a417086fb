"""What every kind of tool does around its own work: check, ask, and never act twice."""

from abc import abstractmethod
from typing import Any

from pydantic import ValidationError

from tenuto.agents import approvals
from tenuto.agents.approvals import Gate, Outcome, Verdict
from tenuto.errors import ToolError
from tenuto.journal.nodes import Node
from tenuto.messages import ToolSpec
from tenuto.runtime.runnable import Runnable
from tenuto.runtime.scope import Scope
from tenuto.values import explain


class BaseTool(Runnable):
    kind = "tool"
    spec: ToolSpec
    gate: Gate
    idempotent = False
    """Safe to run again after a crash inside it."""
    alone = False
    """Never runs beside another call from the same reply."""

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Typed values from JSON data. Raises `ValidationError` or `ToolError`."""

    @abstractmethod
    async def perform(self, scope: Scope, values: dict[str, Any]) -> Any:
        """The tool's own work. One with side effects calls `scope.act()` first."""

    async def execute(self, scope: Scope, input: Any) -> Any:
        return await self.invoke(scope, scope.node.given)

    async def invoke(
        self, scope: Scope, arguments: Any, values: dict[str, Any] | None = None
    ) -> Any:
        """`values` are the caller's own objects, where Python code rather than a model calls."""
        values = self._checked(arguments) if values is None else values
        if approvals.was_asked(scope) or await self.gate.applies(scope, values):
            approved = await approvals.approved_arguments(
                scope, self, arguments, self.spec.parameters
            )
            if approved != arguments:
                arguments, values = approved, self._checked(approved)
        if not self.idempotent:
            outcome = await approvals.outcome_of_crash(scope, self, arguments)
            if not outcome.rerun:
                return outcome.result
        return await self.perform(scope, values)

    def check_answer(self, wait: Node, value: Any) -> None:
        if wait.noted("kind") == "approval":
            verdict = Verdict.model_validate(value)
            if verdict.approved and verdict.arguments is not None:
                self.validate(verdict.arguments)
        elif not (outcome := Outcome.model_validate(value)).rerun and wait.noted("typed"):
            self.output_codec.load(outcome.result)

    def _checked(self, arguments: Any) -> dict[str, Any]:
        if not isinstance(arguments, dict):
            raise ToolError(f"The arguments of {self.name} must be a JSON object.")
        try:
            return self.validate(arguments)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {explain(error)}.") from None
