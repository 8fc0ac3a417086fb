"""A server whose tools ask the user, in both of the SDK's ways. It logs what they do."""

import sys
from pathlib import Path
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import InputRequiredResult
from pydantic import BaseModel


class Party(BaseModel):
    size: int


def how_many() -> Elicit[Party]:
    return Elicit("For how many?", Party)


def build(log: Path) -> MCPServer:
    server = MCPServer("inn", log_level="CRITICAL")
    arrived = []

    def note(line):
        with log.open("a") as file:
            print(line, file=file)

    @server.tool()
    def book(party: Annotated[Party, Resolve(how_many)]) -> str:
        note(f"booked {party.size}")
        return f"booked {party.size}"

    @server.tool()
    async def hold(ctx: Context, name: str, together: int = 1, asks: bool = True) -> str:
        note(f"held {name}")
        arrived.append(name)
        with anyio.move_on_after(1):
            while len(arrived) < together:  # noqa: ASYNC110
                await anyio.sleep(0.01)
        if not asks:
            await anyio.sleep(0.1)
            return name
        answer = await ctx.elicit(f"For how many, {name}?", Party)
        return f"{name} {answer.data.size}"

    @server.tool()
    async def quote(ctx: Context, prices: list[int]) -> str:
        price = prices[len(arrived)]
        arrived.append(price)
        party = await ctx.elicit(f"How many at {price}?", Party)
        children = await ctx.elicit("How many are children?", Party)
        return f"{party.data.size} at {price}, {children.data.size}"

    @server.tool()
    def cook(ctx: Context, rounds: int) -> str | InputRequiredResult:
        done = int(ctx.request_state or 0)
        note(f"round {done}")
        return InputRequiredResult(request_state=str(done + 1)) if done < rounds else "served"

    return server


if __name__ == "__main__":
    build(Path(sys.argv[1])).run()
