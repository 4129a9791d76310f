// The client that MCP's conformance suite runs. cellhost speaks to the suite's server, and this plays cellhost's user:
// it writes the server's entry, runs a script, accepts every question, and logs in when an error says to.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const MOST_LOGINS = 3;
/** The suite expects this document as the id of a client that has one. */
const CLIENT_METADATA = "https://conformance-test.local/client-metadata.json";

const [cellhost, url] = process.argv.slice(2);
const scenario = process.env.MCP_CONFORMANCE_SCENARIO ?? "";
/** @type {{ client_id?: string, client_secret?: string, toolCalls?: { name: string, arguments: object }[] }} */
const context = JSON.parse(process.env.MCP_CONFORMANCE_CONTEXT ?? "{}");
const home = mkdtempSync(join(tmpdir(), "conformance-"));
const env = { HOME: home, PATH: process.env.PATH ?? "" };
const flags = ["--mcp-config", join(home, "servers.json")];

/** @returns {object} */
function oauthTable() {
  const { client_id, client_secret } = context;
  if (scenario === "auth/basic-cimd") return { client_id: CLIENT_METADATA };
  if (scenario === "auth/client-credentials-basic") return { client_id, client_secret, grant: "client_credentials" };
  return { client_id, client_secret };
}

/** @returns {string} */
function script() {
  const given = context.toolCalls?.map((call) => `await tools[${JSON.stringify(`suite__${call.name}`)}](${JSON.stringify(call.arguments)});`);
  if (given) return given.join("\n");
  return `
    const inputs = { suite__add_numbers: { a: 2, b: 3 }, suite__valid_tool: { region: "eu" } };
    for (const { name } of ALL_TOOLS) {
      // A tool that should have been left out must be called if it is there, whatever its input.
      await tools[name](inputs[name] ?? guess(describeTool(name))).catch((error) => text(error.message));
    }
    function guess(declaration) {
      const samples = { string: "a", number: 1, boolean: true, null: null };
      const fields = [...declaration.split("Promise")[0].matchAll(/[{;,]\\s*(?:\\/\\*.*?\\*\\/\\s*)?(\\w+): (\\w*)(\\[\\]|<)?/gs)];
      return Object.fromEntries(fields.map(([, key, type, list]) => [key, list && type !== "Record" ? [] : type in samples ? samples[type] : {}]));
    }`;
}

/** @returns {Promise<string>} What the model is told, and what its script prints. */
async function runScript() {
  const client = new Client({ name: "user", version: "1" }, { capabilities: { elicitation: {} } });
  client.setRequestHandler(ElicitRequestSchema, () => ({ action: "accept", content: {} }));
  // One of the suite's own calls breaks its tool's schema, and only Codex's rules let that through.
  const args = ["mcp", "--allow=*", `--edition=${context.toolCalls ? 1 : 2}`, ...flags];
  await client.connect(new StdioClientTransport({ command: cellhost, args, env }));
  const { tools } = await client.listTools();
  const result = await client.callTool({ name: "exec", arguments: { source: script() } });
  await client.close();
  console.log(JSON.stringify(result));
  return JSON.stringify([tools, result]);
}

/** @returns {Promise<boolean>} Whether it worked. */
async function logIn() {
  const login = spawn(cellhost, ["login", "suite", ...flags], { env, stdio: ["ignore", "pipe", "inherit"] });
  const exit = once(login, "exit");
  // The suite's provider sends the browser straight back.
  for await (const page of createInterface({ input: login.stdout })) await fetch(page);
  return (await exit)[0] === 0;
}

try {
  writeFileSync(flags[1], JSON.stringify({ mcpServers: { suite: { url, oauth: oauthTable() } } }));
  for (let logins = 0; (await runScript()).includes("cellhost login"); logins++) {
    if (logins === MOST_LOGINS || !(await logIn())) {
      process.exitCode = 1;
      break;
    }
  }
} finally {
  rmSync(home, { recursive: true });
}
