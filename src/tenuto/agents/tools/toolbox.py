"""What an agent's `tools=` may hold, as tools."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import lru_cache
from typing import Any

from tenuto.agents.middleware import Middleware
from tenuto.agents.tools.base import BaseTool
from tenuto.agents.tools.calls import CallToTool
from tenuto.agents.tools.delegation import Delegate
from tenuto.agents.tools.function import Tool
from tenuto.errors import ConfigError
from tenuto.execution import Runnable
from tenuto.messages import OUTPUT_TOOL
from tenuto.runs.definition import Definition


class Toolset(ABC):
    """Tools that are known only once something has been connected to, such as an MCP server."""

    name: str

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[Sequence[BaseTool]]:
        """The tools, each named `<name>_...`, and usable until the block ends."""


ToolLike = BaseTool | Toolset | Definition[Any] | Callable[..., Any]
Tools = Iterable[ToolLike] | Callable[[], Iterable[ToolLike]]

_MOST_REMEMBERED = 256


def _is_lazy(tools: object) -> bool:
    """A function that lists tools, as against a tool that was not put in a list."""
    if not callable(tools) or isinstance(tools, BaseTool):
        return False
    return not inspect.signature(tools).parameters


class Toolbox:
    """An agent's tools. A function that lists them is asked anew each time."""

    def __init__(self, agent: str, tools: Tools, middleware: Sequence[Middleware]) -> None:
        self._agent = agent
        self._tools = tools
        self._middleware = middleware
        self._remembered = lru_cache(_MOST_REMEMBERED)(self._as_tool)
        self.is_lazy = _is_lazy(tools)
        # Mistakes show where the agent is defined.
        self._fixed = None if self.is_lazy else self._list()

    @property
    def calls(self) -> dict[str, CallToTool]:
        """By name, for the tools that are known without connecting to anything."""
        return self._known()[0]

    @property
    def toolsets(self) -> list[Toolset]:
        return self._known()[1]

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[dict[str, CallToTool]]:
        """`calls`, and those for the toolsets' tools."""
        calls, toolsets = self._fixed or self._list()
        async with contextlib.AsyncExitStack() as stack:
            tools = [call.tool for call in calls.values()]
            for toolset in toolsets:
                tools += await stack.enter_async_context(toolset.open())
            yield self._calls_for(tools) if toolsets else calls

    def _known(self) -> tuple[dict[str, CallToTool], list[Toolset]]:
        try:
            return self._fixed or self._list()
        except (LookupError, RuntimeError):  # It needs a caller's context. `open` raises this.
            return {}, []

    def _list(self) -> tuple[dict[str, CallToTool], list[Toolset]]:
        items = [i if isinstance(i, Toolset) else self._tool_for(i) for i in self._listed()]
        self._check_names(items)
        calls = self._calls_for(item for item in items if isinstance(item, BaseTool))
        return calls, [item for item in items if isinstance(item, Toolset)]

    def _tool_for(self, item: ToolLike) -> BaseTool:
        """Reading a function's schema is slow, so that is kept between listings."""
        return self._remembered(item) if isinstance(item, Hashable) else self._as_tool(item)

    def _calls_for(self, tools: Iterable[BaseTool]) -> dict[str, CallToTool]:
        calls = [CallToTool(tool, self._middleware) for tool in tools]
        self._check_names(calls)
        return {call.name: call for call in calls}

    def _check_names(self, items: Iterable[Runnable | Toolset]) -> None:
        taken = {OUTPUT_TOOL}
        for name in (item.name for item in items):
            if name in taken:
                clash = (
                    "a tool with the reserved name" if name == OUTPUT_TOOL else "two tools named"
                )
                raise ConfigError(
                    f"The agent {self._agent!r} has {clash} {name!r}. "
                    "Rename it, as in tool(name=...)(function)."
                )
            taken.add(name)

    def _listed(self) -> Iterable[ToolLike]:
        tools: Any = self._tools
        if self.is_lazy:
            tools = tools()
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise ConfigError(f"The tools of {self._agent!r} must be a list, as in tools=[search].")
        return tools

    def _as_tool(self, item: ToolLike) -> BaseTool:
        if isinstance(item, Definition):
            return Delegate(item)
        if callable(item) and not isinstance(item, BaseTool):
            item = Tool(item)
        if isinstance(item, Tool) and item.unbound_parameter:
            raise ConfigError(
                f"The tool {item.name!r} of {self._agent!r} is a method. Take it from an instance, "
                "not from its class."
            )
        if isinstance(item, BaseTool):
            return item
        raise ConfigError(
            f"A tool of {self._agent!r} must be a function, an agent or a workflow, not {item!r}."
        )
