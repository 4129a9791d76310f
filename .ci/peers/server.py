"""An MCP server on the official Python SDK: on stdio, or on the port that its argument names."""

import sys
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

server = MCPServer("python")


class Nothing(BaseModel):
    note: str = ""


@server.tool()
def double(n: int) -> int:
    return 2 * n


@server.tool()
async def ask(context: Context) -> str:
    await context.report_progress(1, 2, "Asking")
    return (await context.elicit("Go on?", Nothing)).action


def question() -> Elicit[Nothing]:
    return Elicit("Go on?", Nothing)


@server.tool()
def confirm(answer: Annotated[Nothing, Resolve(question)]) -> str:
    """Asks in the way that works in both revisions."""
    return f"accept{answer.note}"


if len(sys.argv) > 1:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
