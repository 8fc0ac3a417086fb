"""What an agent's `tools=` may hold, as tools."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import lru_cache
from typing import Any, NamedTuple

from tenuto.agents.middleware import Middleware
from tenuto.agents.tools.base import BaseTool
from tenuto.agents.tools.calls import CallToTool
from tenuto.agents.tools.deferred import DeferredCall
from tenuto.agents.tools.delegation import Delegate
from tenuto.agents.tools.function import Tool
from tenuto.checks import check_type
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

_MOST_REMEMBERED = 4096
_LONGEST_DESCRIPTION = 200


class Deferred:
    """Tools that stay out of an agent's requests until its model has searched for them.

    Args:
        tools: Functions, agents, workflows and MCP servers, or one of those.
        description: Tells the model what there is to find, in up to 200 characters. By default it
            is told the tools' names, or the commonest words in them.

    Raises:
        ConfigError: An argument is invalid.
    """

    def __init__(self, tools: Iterable[ToolLike] | ToolLike, *, description: str = "") -> None:
        check_type(description, str, "Deferred(description=)", "text")
        if len(description) > _LONGEST_DESCRIPTION:
            raise ConfigError(
                f"Deferred(description=) is sent with every request, and may have up to "
                f"{_LONGEST_DESCRIPTION} characters."
            )
        is_many = isinstance(tools, Iterable) and not isinstance(tools, str)
        self.tools: tuple[Any, ...] = tuple(tools) if is_many else (tools,)  # type: ignore[arg-type]
        self.description = description


Tools = Iterable[ToolLike | Deferred] | Callable[[], Iterable[ToolLike | Deferred]]


class _Listing(NamedTuple):
    calls: dict[str, CallToTool]
    toolsets: list[Toolset]
    topics: Mapping[str, str]
    """By the name of each tool or toolset that is deferred, its `Deferred`'s description."""


def _flattened(items: Iterable[Any], topic: str | None = None) -> Iterator[tuple[Any, str | None]]:
    """Each tool or toolset, with its topic if it is deferred."""
    for item in items:
        if isinstance(item, Deferred):
            yield from _flattened(item.tools, item.description or topic or "")
        else:
            yield item, topic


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
        return self._known().calls

    @property
    def toolsets(self) -> list[Toolset]:
        return self._known().toolsets

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[dict[str, CallToTool]]:
        """`calls`, and those for the toolsets' tools."""
        calls, toolsets, topics = self._fixed or self._list()
        async with contextlib.AsyncExitStack() as stack:
            found = list(calls.values())
            for toolset in toolsets:
                tools = await stack.enter_async_context(toolset.open())
                found += (self._call_for(tool, topics.get(toolset.name)) for tool in tools)
            self._check_names(found)
            yield {call.name: call for call in found}

    def _known(self) -> _Listing:
        try:
            return self._fixed or self._list()
        except (LookupError, RuntimeError):  # It needs a caller's context. `open` raises this.
            return _Listing({}, [], {})

    def _list(self) -> _Listing:
        items = [
            (item if isinstance(item, Toolset) else self._tool_for(item), topic)
            for item, topic in _flattened(self._listed())
        ]
        self._check_names(item for item, _ in items)
        return _Listing(
            {i.name: self._call_for(i, topic) for i, topic in items if isinstance(i, BaseTool)},
            [item for item, _ in items if isinstance(item, Toolset)],
            {item.name: topic for item, topic in items if topic is not None},
        )

    def _tool_for(self, item: ToolLike) -> BaseTool:
        """Reading a function's schema is slow, so that is kept between listings."""
        return self._remembered(item) if isinstance(item, Hashable) else self._as_tool(item)

    def _call_for(self, tool: BaseTool, topic: str | None) -> CallToTool:
        if topic is None:
            return CallToTool(tool, self._middleware)
        return DeferredCall(tool, self._middleware, topic)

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

    def _listed(self) -> Iterable[ToolLike | Deferred]:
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
