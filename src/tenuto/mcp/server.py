"""`MCPServer`: connects to a server over stdio or HTTP, and lists its tools."""

import contextlib
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from tenuto.agents.tools.toolbox import Toolset
from tenuto.checks import Duration, check_name, check_seconds
from tenuto.errors import ConfigError
from tenuto.mcp.connection import SharedConnection, abortable
from tenuto.mcp.tools import MCPTool
from tenuto.redaction import keep_secret_headers, keep_secret_variables, keep_url_secrets, redact

Names = bool | Collection[str]
"""All of the server's tools, none, or those with these names."""

_MOST_PAGES = 100


class MCPServer(Toolset):
    """An MCP server, to put in `Agent(tools=)`. The model sees each tool as `<name>_<tool>`.

    Give either `command` or `url`. A name in `only`, `approval` or `idempotent` that the server
    does not have raises `ConfigError` on connecting.

    Args:
        name: The prefix of its tools' names.
        command: A program that speaks MCP over stdio, and its arguments.
        env: Variables for that program. Of yours, it gets only basics such as `PATH`.
        url: The address of a server that speaks streamable HTTP.
        headers: HTTP headers to send to `url`, such as `Authorization`.
        only: The names of the tools to offer. By default, all.
        approval: Which calls wait for a person's approval: True for all, the tools' names, or a
            predicate over a tool's name and arguments.
        idempotent: Which tools may run again after a crash or a lost connection: True for all, or
            their names. The server's own hints are not trusted.
        timeout: The time allowed for each request, in seconds or as a `timedelta`.
    """

    def __init__(
        self,
        name: str,
        *,
        command: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        only: Collection[str] | None = None,
        approval: Names | Callable[[str, dict[str, Any]], Any] = False,
        idempotent: Names = False,
        timeout: Duration = 300,
    ) -> None:
        self.name = check_name(name, "An MCP server")
        if bool(command) == bool(url) or isinstance(command, str):
            raise ConfigError(f'Give {name!r} either command=["program", "argument"] or url=.')
        if any(isinstance(names, str) for names in (only, approval, idempotent)):
            raise ConfigError(f"only=, approval= and idempotent= of {name!r} take lists of names.")
        keep_secret_variables(env or {})
        keep_secret_headers(headers or {})
        keep_url_secrets(url or "")
        self._command, self._env = command, dict(env or {})
        self._url, self._headers = url, dict(headers or {})
        self._only, self._approval, self._idempotent = only, approval, idempotent
        self._timeout = check_seconds(timeout, "timeout")
        self._connection = SharedConnection(self._connect)

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[list[MCPTool]]:
        """Connect, and yield the server's tools until the block ends.

        An agent does this itself. Wrap the block around many runs to keep one connection for all.

        Raises:
            ConfigError: The server cannot be reached, or lacks a tool that was named.
        """
        async with contextlib.AsyncExitStack() as stack:
            try:
                client = await stack.enter_async_context(self._connection.use())
                async with abortable():
                    listed = await self._list(client)
            except Exception as error:
                raise ConfigError(
                    f"Cannot use the MCP server {self.name!r}: {_cause(error)}"
                ) from None
            self._check_names([tool.name for tool in listed])
            yield [self._tool(t) for t in listed if self._only is None or t.name in self._only]

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[Client]:
        async with contextlib.AsyncExitStack() as stack:
            server: Any
            if self._command:
                program, *arguments = self._command
                server = StdioServerParameters(command=program, args=arguments, env=self._env)
            else:
                http = httpx2.AsyncClient(headers=self._headers, timeout=self._timeout)
                await stack.enter_async_context(http)
                server = streamable_http_client(self._url or "", http_client=http)
            yield await stack.enter_async_context(
                Client(server, read_timeout_seconds=self._timeout)
            )

    async def _list(self, client: Client) -> list[types.Tool]:
        listed, cursor = [], None
        try:
            for _ in range(_MOST_PAGES):
                page = await client.list_tools(cursor=cursor)
                listed += page.tools
                if not (cursor := page.next_cursor):
                    return listed
        except Exception:
            self._connection.discard(client)
            raise
        raise ConfigError(f"its list of tools is over {_MOST_PAGES} pages long.")

    def _check_names(self, offered: list[str]) -> None:
        """Refuse unknown names, since a typo in `approval` would leave the real tool unguarded."""
        for names in (self._only, self._approval, self._idempotent):
            if isinstance(names, Collection) and (unknown := set(names) - set(offered)):
                raise ConfigError(
                    f"The MCP server {self.name!r} has no tool {min(unknown)!r}. "
                    f"It has: {', '.join(offered)}."
                )

    def _tool(self, listed: types.Tool) -> MCPTool:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{self.name}_{listed.name}")[:64]
        rule = self._approval
        approval = (
            (lambda **arguments: rule(listed.name, arguments))
            if callable(rule)
            else _among(listed.name, rule)
        )
        return MCPTool(
            name, listed, self._connection, approval, _among(listed.name, self._idempotent)
        )


def _among(name: str, names: Names) -> bool:
    return names if isinstance(names, bool) else name in names


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return redact(str(error) or type(error).__name__)
