// An MCP server on the official TypeScript SDK: on stdio, or on the port that its argument names.

import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

async function serve(transport) {
  const server = new McpServer({ name: "node", version: "1" });
  server.registerTool("double", { inputSchema: { n: z.number() } }, ({ n }) => ({ content: [], structuredContent: { result: 2 * n } }));
  server.registerTool("ask", {}, async ({ requestId }) => {
    const question = { message: "Go on?", requestedSchema: { type: "object", properties: {} } };
    const { action } = await server.server.elicitInput(question, { relatedRequestId: requestId });
    return { content: [{ type: "text", text: action }] };
  });
  await server.connect(transport);
  return transport;
}

if (process.argv[2]) {
  const sessions = new Map();
  createServer(async (request, response) => {
    const options = { sessionIdGenerator: randomUUID, onsessioninitialized: (id) => sessions.set(id, transport) };
    const transport = sessions.get(request.headers["mcp-session-id"]) ?? (await serve(new StreamableHTTPServerTransport(options)));
    await transport.handleRequest(request, response);
  }).listen(Number(process.argv[2]), "127.0.0.1");
} else {
  await serve(new StdioServerTransport());
}
