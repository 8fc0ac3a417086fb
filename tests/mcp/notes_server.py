"""A server written with the official SDK. It logs each call that takes effect to a file."""

import os
from pathlib import Path

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError


def build(log: Path) -> MCPServer:
    server = MCPServer("notes", log_level="CRITICAL")

    @server.tool()
    def add(text: str) -> str:
        """Add a note."""
        if text == "refuse":
            raise ToolError("That note is not allowed.")
        with log.open("a") as file:
            print(text, file=file)
        if text == "die" and log.read_text().count("die") == 1:
            os._exit(1)
        return f"added {text}"

    @server.tool()
    def sketch() -> Image:
        return Image(data=b"\x89PNG\xff", format="png")

    @server.tool()
    def whoami() -> int:
        return os.getpid()

    return server


if __name__ == "__main__":
    build(Path(os.environ["NOTES_LOG"])).run()
