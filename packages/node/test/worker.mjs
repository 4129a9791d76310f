// One worker of a web server, for python/tests/test_scenarios.py. python/tests/worker.py describes its protocol.

import { randomUUID } from "node:crypto";
import { appendFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";

import { simulateReadableStream, stepCountIs, streamText, tool } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { CodeMode } from "cellhost";
import { codeMode } from "cellhost/ai";
import { z } from "zod";

const { folder, has_users: hasUsers, mcp_servers: mcpServers, ...given } = JSON.parse(process.argv[3]);
const options = { mcpServers, ...given };
const REST = "for the rest of the script";
let request, reply, serving;

const note = ({ what }) => (appendFileSync(`${folder}/effects`, `${what}\n`), what);

async function pay({ amount }, { abortSignal }) {
  if (request.hangs_up) await (serving.abort(), sleep(100, 0, { signal: abortSignal }));
  return note({ what: `paid ${amount}` });
}

const tools = {
  note: { inputSchema: z.object({ what: z.string() }), execute: note },
  pay: { inputSchema: z.object({ amount: z.number() }), execute: pay },
  blob: { inputSchema: z.object({}), execute: () => Uint8Array.of(0xfb, 0xff, 0xfe) },
  digits: { inputSchema: z.object({}), execute: () => "123" },
};

async function plain() {
  const code = await CodeMode.start({ tools: { ...tools, pay: { ...tools.pay, ask: true } }, ...options });
  return async (state) => {
    const session = hasUsers ? request.user : (state.session ?? randomUUID());
    const common = { session, credentials: { key: `${session}'s key` }, onOutput: (item) => reply.streamed.push(item) };
    const having = (word) => state.ids.filter((_, index) => request.answers[index].includes(word));
    const result = await (request.answers
      ? code.resume(state.token, { approve: having("yes"), restOfScript: having(REST), ...common })
      : code.run(request.source, common));
    const calls = result.paused?.calls ?? [];
    reply.state = { session, token: result.paused?.token, ids: calls.map(({ id }) => id) };
    reply.waiting = calls.map(({ name, input }) => [name, input]);
    Object.assign(reply, { text: String(result), failed: Boolean(result.error), description: code.description });
  };
}

async function withAi() {
  const doStream = async ({ prompt, tools: [exec] }) => {
    const { text: source, output } = prompt.at(-1).content.at(-1);
    Object.assign(reply, { description: exec.description, model_saw: JSON.stringify(prompt) });
    if (output) Object.assign(reply, { text: output.value ?? output.reason, failed: output.type === "error-text" });
    const call = { type: "tool-call", toolCallId: "call_0", toolName: "exec", input: JSON.stringify({ source }) };
    const finishReason = { unified: output ? "stop" : "tool-calls" };
    const finish = { type: "finish", finishReason, usage: { inputTokens: {}, outputTokens: {} } };
    return { stream: simulateReadableStream({ chunks: output ? [finish] : [call, finish] }) };
  };
  const perUser = {
    session: ({ runtimeContext }) => runtimeContext.user,
    userCredentials: ({ runtimeContext }) => ({ key: `${runtimeContext.user}'s key` }),
  };
  const pauses = new Map();
  const wrapped = Object.fromEntries(Object.entries(tools).map(([name, each]) => [name, tool(each)]));
  const { exec } = await codeMode(wrapped, { pauses, ...options, ...(hasUsers && perUser) });

  return async ({ messages = [], ids, pauses: earlier = [] }) => {
    for (const [id, pause] of earlier) pauses.set(id, pause);
    const content = request.answers?.map((reason, index) => {
      return { type: "tool-approval-response", approvalId: ids[index], approved: reason.startsWith("yes"), reason };
    });
    messages.push(content ? { role: "tool", content } : { role: "user", content: request.source });
    const result = streamText({
      model: new MockLanguageModelV4({ doStream }),
      messages,
      stopWhen: stepCountIs(9),
      abortSignal: serving.signal,
      runtimeContext: { user: request.user },
      ...exec.settings({ toolApproval: { pay: "user-approval" } }),
    });
    const asked = [];
    for await (const part of result.fullStream) {
      if (part.type === "error") throw part.error;
      if (part.type === "tool-approval-request") asked.push(part);
      if (part.preliminary && part.output.text.endsWith("\n"))
        reply.streamed = part.output.text.split("\n").slice(0, -1);
    }
    messages.push(...(await result.responseMessages));
    reply.state = { messages, ids: asked.map(({ approvalId }) => approvalId), pauses: [...pauses] };
    reply.waiting = asked.map(({ toolCall: { input } }) => [input.call?.name, input.call?.input]);
  };
}

const serve = await { typescript: plain, ai: withAi }[process.argv[2]]();
console.log("{}");
for await (const line of createInterface(process.stdin)) {
  [request, reply, serving] = [JSON.parse(line), { streamed: [] }, new AbortController()];
  await serve(request.state ?? {}).catch((error) => (reply.text = reply.raised = String(error)));
  console.log(JSON.stringify(reply));
}
