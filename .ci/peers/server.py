"""An MCP server on the official Python SDK: on stdio, or on the port that its argument names."""

import sys

from mcp.server.mcpserver import Context, MCPServer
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


if len(sys.argv) > 1:
    server.run("streamable-http", port=int(sys.argv[1]))
else:
    server.run()
