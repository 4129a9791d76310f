// A chat endpoint for `useChat`, with users, streaming and approvals. It keeps nothing itself.
// Usage: node web-app.ts PORT, once for each worker. On several machines, give `codeMode` a PostgreSQL `ledger`.

import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import { json } from "node:stream/consumers";

import { openai } from "@ai-sdk/openai";
import { convertToModelMessages, stepCountIs, streamText, tool, type UIMessage } from "ai";
import { codeMode } from "cellhost/ai";
import { z } from "zod";

import { stock } from "./shop.ts";

// Your own login goes here.
const USERS_BY_HEADER = new Map([
  ["Bearer ann-token", "ann"],
  ["Bearer bob-token", "bob"],
]);

const refund = tool({
  description: "Pays dollars back to the user.",
  inputSchema: z.object({ order: z.int(), amount: z.number() }),
  contextSchema: z.object({ user: z.string() }),
  execute: ({ order, amount }, { context: { user } }) => {
    const receipt = `refunded $${amount.toFixed(2)} to ${user} for order ${order}`;
    console.log(receipt);
    return receipt;
  },
});

// The browser chooses a chat's id, so the user's name must be part of the session's.
const { exec } = await codeMode(
  { stock: tool(stock), refund },
  { session: ({ runtimeContext: { user, chat } }) => `${user}/${chat}` },
);
const settings = exec.settings({ toolApproval: { refund: "user-approval" } });

async function answer(request: IncomingMessage, response: ServerResponse): Promise<void> {
  const user = USERS_BY_HEADER.get(request.headers.authorization ?? "");
  if (!user) return void response.writeHead(401).end();
  const { id: chat, messages } = (await json(request)) as { id: string; messages: UIMessage[] };
  const result = streamText({
    model: openai.chat(process.env.OPENAI_MODEL ?? ""),
    messages: await convertToModelMessages(messages, { tools: settings.tools }),
    stopWhen: stepCountIs(20),
    runtimeContext: { user, chat },
    toolsContext: { exec: { refund: { user } } },
    ...settings,
  });
  // An approved script goes on even if the browser has left.
  void result.consumeStream();
  await result.pipeUIMessageStreamToResponse(response);
}

createServer((request, response) => {
  answer(request, response).catch((error: unknown) => {
    console.error(error);
    response.destroy();
  });
}).listen(Number(process.argv[2]), "127.0.0.1", () => console.error("listening"));
