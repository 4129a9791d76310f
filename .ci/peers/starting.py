"""`cellhost mcp` answers before slow servers have started, and on a busy machine any server can be slow."""


async def wait_for_servers(client):
    """Each listing waits a moment for the servers that are starting, so the loop needs no pause."""
    while any("is still starting" in tool.description for tool in (await client.list_tools()).tools):
        pass
