// Does one job with the official MCP client on two real servers, directly and through `cellhost mcp`, and
// reports the bytes that would reach a model. The job: add the totals of the largest orders of two regions.
//
// Usage: node .ci/mcp-trial.mjs PATH/TO/cellhost

import { mkdtempSync, realpathSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

import { toolsOnceStarted } from "./peers/starting.mjs";

const folder = realpathSync(mkdtempSync(join(tmpdir(), "mcp-trial-")));
const paths = ["north", "south"].map((region, index) => {
  const order = (id) => ({ id, region, customer: `customer-${id % 17}`, status: "shipped", total: 20 * (id + index) });
  writeFileSync(join(folder, `${region}.json`), JSON.stringify(Array.from({ length: 120 }, (_, id) => order(id))));
  return join(folder, `${region}.json`);
});
const program = (name) => join(import.meta.dirname, "node_modules/.bin", name);
const mcpServers = {
  files: { command: program("mcp-server-filesystem"), args: [folder] },
  everything: { command: program("mcp-server-everything") },
};

const bytes = (value) => Buffer.byteLength(JSON.stringify(value));

/** Runs `job` with a client of each server, and counts what a model is shown: definitions and content. */
async function measure(servers, job) {
  const report = { tools: 0, definitionBytes: 0, calls: 0, argumentBytes: 0, resultBytes: 0 };
  const clients = {};
  for (const [server, parameters] of Object.entries(servers)) {
    clients[server] = new Client({ name: "mcp-trial", version: "1" });
    await clients[server].connect(new StdioClientTransport(parameters));
    for (const { name, description, inputSchema } of await toolsOnceStarted(clients[server])) {
      report.tools++;
      report.definitionBytes += bytes({ name, description, inputSchema });
    }
  }
  report.answer = await job(async (server, name, input) => {
    const { content } = await clients[server].callTool({ name, arguments: input });
    report.calls++;
    report.argumentBytes += bytes(input);
    report.resultBytes += Buffer.byteLength(content[0].text);
    return content[0].text;
  });
  await Promise.all(Object.values(clients).map((client) => client.close()));
  return report;
}

const direct = await measure(mcpServers, async (call) => {
  const files = await Promise.all(paths.map((path) => call("files", "read_text_file", { path })));
  const [a, b] = files.map((text) => Math.max(...JSON.parse(text).map((order) => order.total)));
  return call("everything", "get-sum", { a, b });
});

const source = `const files = await Promise.all(${JSON.stringify(paths)}.map((path) => tools.files__read_text_file({ path })));
const [a, b] = files.map((file) => Math.max(...JSON.parse(file.structuredContent.content).map((order) => order.total)));
content((await tools.everything__get_sum({ a, b })).content);`;
writeFileSync(join(folder, "mcp.json"), JSON.stringify({ mcpServers }));
const throughCellhost = (...flags) => {
  const cellhost = { command: process.argv[2], args: ["mcp", "--mcp-config", join(folder, "mcp.json"), ...flags] };
  return measure({ cellhost }, (call) => call("cellhost", "exec", { source }));
};
const [codeMode, withIndex] = [await throughCellhost(), await throughCellhost("--max-description-tokens", "1000")];

rmSync(folder, { recursive: true });
console.log(JSON.stringify({ direct, codeMode, withIndex }, null, 2));
