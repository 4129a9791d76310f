// `cellhost mcp` answers before slow servers have started, and on a busy machine any server can be slow.

/** Each listing waits a moment for the servers that are starting, so the loop needs no pause. */
export async function toolsOnceStarted(client) {
  for (;;) {
    const { tools } = await client.listTools();
    if (!tools.some(({ description }) => description.includes("is still starting"))) return tools;
  }
}
