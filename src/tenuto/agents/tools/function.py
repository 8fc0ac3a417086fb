"""Typed Python functions as tools."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, overload

from tenuto.agents.tools.approvals import Approval, ApprovalPolicy
from tenuto.agents.tools.base import BaseTool
from tenuto.checks import check_name
from tenuto.errors import InputError, TenutoError, ToolError
from tenuto.execution import failures, signatures
from tenuto.execution.concurrency import processes
from tenuto.execution.concurrency.blocking import block_on, call_either, is_async, running_loop
from tenuto.execution.concurrency.threads import current_scope
from tenuto.execution.context import Context
from tenuto.execution.halts import NodeFailed
from tenuto.execution.host import Host, must_finish
from tenuto.execution.nested.nesting import call_nested, nested_run
from tenuto.execution.results import result_of
from tenuto.execution.scope import Scope
from tenuto.messages import ToolSpec
from tenuto.models.schemas import describe_function
from tenuto.nodes import Blob, Node, kinds
from tenuto.values import Codec, Saved, Unreadable, drained, jsonable
from tenuto.values.classes import is_record
from tenuto.values.plain import is_generator

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class _DirectCall:
    """The arguments of a call from Python. Each generator among them has been read into a list."""

    values: dict[str, Any]
    generators: frozenset[str]

    @classmethod
    def of(cls, values: dict[str, Any]) -> "_DirectCall":
        return cls(drained(values), frozenset(k for k, v in values.items() if is_generator(v)))

    def arguments(self) -> dict[str, Any]:
        return {k: iter(v) if k in self.generators else v for k, v in self.values.items()}


class Tool(BaseTool, Generic[P, R]):
    """Called from a step or another tool, it is saved like a model's call. Elsewhere it is the
    plain function, unless it needs approval."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        approval: Approval = False,
        idempotent: bool = False,
        alone: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name = check_name(name or signatures.name_of(function), "A tool")
        self._context = signatures.context_parameter(function)
        self._schema = describe_function(function, skip=[self._context] if self._context else [])
        parameters = self._schema.parameters
        self.spec = ToolSpec(self.name, description or self._schema.description, parameters)
        self.gate = ApprovalPolicy(approval, self.name, parameters.get("properties", {}))
        self.idempotent = idempotent
        self.alone = alone

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if (scope := current_scope.get()) is None:
            return self._outside_a_run()(*args, **kwargs)
        call: Any = self.acall(*args, **kwargs)
        if not is_async(self.function):
            if running_loop() is None:
                return block_on(call)  # type: ignore[no-any-return]
            scope.nested.promised.append(call)
        return call  # type: ignore[no-any-return]

    async def acall(self, *args: Any, **kwargs: Any) -> Any:
        """Call it from async code inside a run, whether or not the function is async."""
        if (scope := current_scope.get()) is None:
            return await call_either(self._outside_a_run(), *args, **kwargs)
        try:
            node = await call_nested(scope, self, _DirectCall.of(self._bind(args, kwargs)))
        except NodeFailed as failed:
            if failed.error["type"] == ToolError.__name__:
                raise ToolError(failed.error["message"]) from failed
            error = nested_run(scope, Host(self), failed.node.path).as_error()
            raise error from failures.origin(failed)
        return self.restore(scope.tree, node)

    @functools.cached_property
    def output_codec(self) -> Codec[Any]:  # type: ignore[override]
        return signatures.return_codec(self.function) or Codec()

    def accept(self, input: Any) -> Saved:
        if isinstance(input, _DirectCall):  # The caller's objects go through, secrets included.
            return super().accept(input.values)
        if is_record(input) and not isinstance(input, tuple):  # A step's output, as arguments.
            input = {name: getattr(input, name, data) for name, data in jsonable(input).items()}
        return Codec[Any](Any, self.classes).store(input, f"The input of {self.name!r}")

    @property
    def editable(self) -> dict[str, Any]:
        return self._schema.lenient_parameters

    def unwrap(self, input: Any) -> Any:
        return input.values if isinstance(input, _DirectCall) else input

    def traits(self) -> tuple[Any, ...]:
        return self.name, self.function, self.gate.approval

    def classes(self) -> Iterable[type]:
        return [*super().classes(), *self._schema.codec.classes()]

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._schema.validate(arguments)

    def validate_objects(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._schema.validate_objects(arguments)

    async def execute(self, scope: Scope, input: Any) -> Saved:
        if recovered := self._recovered(scope.node):
            return recovered
        node, values = scope.node, None
        if isinstance(input, _DirectCall):
            values = self._checked(self.validate_objects, input.values) | input.arguments()
        elif node.saved_input.exact:
            values = self._checked(self.validate_objects, self._objects_in(node.saved_input))
        result = await self.invoke(scope, node.given, values)
        return result if isinstance(result, Saved) else self.save_output(result)

    async def perform(self, scope: Scope, values: dict[str, Any]) -> Saved:
        context = {self._context: Context(scope)} if self._context else {}
        is_for_model = scope.node.kind == kinds.TOOL_CALL
        save = _for_model if is_for_model else self.save_output
        await scope.act()
        token = must_finish.set(must_finish.get() or not self.idempotent)
        try:
            returned = await result_of(scope, self.function, save, **values, **context)
        finally:
            must_finish.reset(token)
        scope.has_acted = True
        if isinstance(returned.outcome, Exception):
            if is_for_model:
                raise ToolError(f"The tool ran, but its result cannot be read: {returned.outcome}")
            with suppress(InputError):  # Kept for a retry, in case the annotation is what is wrong.
                scope.node.output = Blob.of(Codec[Any]().record(drained(returned.value)))
        return returned.saved()

    def _recovered(self, node: Node) -> Saved | None:
        """A result that an earlier attempt could not save, if today's code can."""
        if node.detail.unsaved and node.output:
            with suppress(InputError, Unreadable):
                return self.save_output(self._objects_in(node.saved_output))
        return None

    def _outside_a_run(self) -> Callable[P, R]:
        processes.refuse_in_child(self.name, f"call {self.name}.function(...) to go without")
        if self.gate.approval:
            raise TenutoError(
                f"{self.name} needs approval, which only a run can ask for. Call it in a step or "
                f"tool, or call {self.name}.function(...) to go without."
            )
        return self.function

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The call has a context of its own, so the caller's may be passed or left out."""
        signature = inspect.signature(self.function)
        others = [p for p in signature.parameters.values() if p.name != self._context]
        bound = signature.replace(parameters=others).bind(
            *(arg for arg in args if not isinstance(arg, Context)),
            **{name: value for name, value in kwargs.items() if name != self._context},
        )
        return dict(bound.arguments)


def _for_model(result: Any) -> Saved:
    return Saved(jsonable(result if type(result) is str else drained(result)))


@overload
def tool(function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    approval: Approval = False,
    idempotent: bool = False,
    alone: bool = False,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Give a function options as a tool, and have calls to it from plain Python saved.

    Args:
        approval: True, or a predicate over the arguments, to wait for a person first.
        idempotent: Run it again after a crash inside it, without asking anyone.
        alone: Never run it beside another call from the same reply.
    """
    return Tool(function, **options) if function else functools.partial(Tool, **options)
