// Runs one script with the official TypeScript client, and prints what came of it. The argument is the job, as JSON.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

import { toolsOnceStarted } from "./starting.mjs";

const job = JSON.parse(process.argv[2]);
const report = { questions: [], progress: [] };
const options = { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode: job.modern ? "auto" : "legacy" } };
const client = new Client({ name: "test", version: "1" }, options);
client.setRequestHandler("elicitation/create", ({ params: { message } }) => {
  report.questions.push(message);
  return { action: message.includes('"no"') ? "decline" : "accept", content: {} };
});
await client.connect(
  job.url
    ? new StreamableHTTPClientTransport(new URL(job.url), { requestInit: { headers: job.headers } })
    : new StdioClientTransport({ command: job.command[0], args: job.command.slice(1) }),
);
await toolsOnceStarted(client);
const onprogress = ({ message }) => report.progress.push(message);
const { content } = await client.callTool({ name: "exec", arguments: { source: job.source } }, { onprogress });
console.log(JSON.stringify({ ...report, text: content.map((block) => block.text).join("\n"), version: client.getNegotiatedProtocolVersion() }));
await client.close();
