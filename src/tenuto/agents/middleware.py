"""Code that wraps an agent's runs, model calls and tool calls."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tenuto.execution.context import Context
from tenuto.execution.scope import Scope
from tenuto.messages import Prompt, Reply, Request

Point = Literal["run", "model", "tool"]


@dataclass(frozen=True)
class ToolInput:
    name: str
    arguments: dict[str, Any]


class Middleware:
    """Override any method: change what goes to `proceed`, change what comes back, or skip it."""

    streams = False
    """Set this if it never changes or withholds what a model says. Otherwise, where it wraps
    runs or model calls, a stream gets the agent's text only once the agent has finished. Where it
    wraps tool calls, a stream gets a sub-agent's answer only as the call's result."""

    async def run(
        self, ctx: Context, prompt: Prompt, proceed: Callable[[Prompt], Awaitable[Any]]
    ) -> Any:
        return await proceed(prompt)

    async def model(
        self, ctx: Context, request: Request, proceed: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        return await proceed(request)

    async def tool(
        self, ctx: Context, call: ToolInput, proceed: Callable[[ToolInput], Awaitable[Any]]
    ) -> Any:
        return await proceed(call)


def around(middleware: Sequence[Middleware], point: Point) -> list[Middleware]:
    return [m for m in middleware if getattr(type(m), point) is not getattr(Middleware, point)]


def withholds_text(middleware: Sequence[Middleware]) -> bool:
    return not all(m.streams for m in around(middleware, "run") + around(middleware, "model"))


async def through(
    scope: Scope,
    layers: Sequence[Middleware],
    point: Point,
    value: Any,
    core: Callable[[Any], Awaitable[Any]],
) -> Any:
    """The first layer is the outermost."""
    if not layers:
        return await core(value)

    async def proceed(value: Any) -> Any:
        return await scope.nested.own(lambda: core(value))

    call: Callable[[Any], Awaitable[Any]] = proceed
    for layer in reversed(layers):
        call = partial(_wrap, getattr(layer, point), Context(scope), call)
    return await scope.call(call, value)


async def _wrap(method: Any, ctx: Context, proceed: Any, value: Any) -> Any:
    return await method(ctx, value, proceed)
