"""What an agent's `tools=` may hold, as tools."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

from tenuto.agents.base_tool import BaseTool
from tenuto.agents.delegation import Delegate
from tenuto.agents.middleware import Middleware
from tenuto.agents.tool_calls import CallToTool
from tenuto.agents.tools import Tool
from tenuto.errors import ConfigError
from tenuto.messages import OUTPUT_TOOL
from tenuto.runtime.definition import Definition

ToolLike = BaseTool | Definition[Any] | Callable[..., Any]
Tools = Iterable[ToolLike] | Callable[[], Iterable[ToolLike]]


def _is_lazy(tools: object) -> bool:
    """A function that lists tools, as against a tool that was not put in a list."""
    if not callable(tools) or isinstance(tools, BaseTool):
        return False
    return not inspect.signature(tools).parameters


class Toolbox:
    def __init__(self, agent: str, tools: Tools, middleware: Sequence[Middleware]) -> None:
        self._agent = agent
        self._tools = tools
        self._middleware = middleware
        if not _is_lazy(tools):  # Mistakes show where the agent is defined.
            _ = self.calls

    @cached_property
    def calls(self) -> dict[str, CallToTool]:
        calls: dict[str, CallToTool] = {}
        for tool in map(self._as_tool, self._listed()):
            if tool.name in calls or tool.name == OUTPUT_TOOL:
                taken = "two tools named" if tool.name in calls else "a tool with the reserved name"
                raise ConfigError(
                    f"The agent {self._agent!r} has {taken} {tool.name!r}. "
                    "Rename it, as in tool(name=...)(function)."
                )
            calls[tool.name] = CallToTool(tool, self._middleware)
        return calls

    def _listed(self) -> Iterable[ToolLike]:
        tools: Any = self._tools
        if _is_lazy(tools):
            tools = tools()
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise ConfigError(f"The tools of {self._agent!r} must be a list, as in tools=[search].")
        return tools

    def _as_tool(self, item: ToolLike) -> BaseTool:
        if isinstance(item, BaseTool):
            return item
        if isinstance(item, Definition):
            return Delegate(item)
        if callable(item):
            return Tool(item)
        raise ConfigError(
            f"A tool of {self._agent!r} must be a function, an agent or a workflow, not {item!r}."
        )
