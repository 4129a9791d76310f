// An agent of Vercel's AI SDK that asks before each refund. Usage: node with-ai.ts PROMPT

import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool, type ModelMessage, type ToolApprovalResponse } from "ai";
import { codeMode, type ExecInput } from "cellhost/ai";

import { confirm } from "./confirm.ts";
import { refund, stock } from "./shop.ts";

const tools = await codeMode({ stock: tool(stock), refund: tool(refund) });
const settings = tools.exec.settings({ toolApproval: { refund: "user-approval" } });
const model = openai.chat(process.env.OPENAI_MODEL ?? "");

const messages: ModelMessage[] = [{ role: "user", content: process.argv[2] ?? "" }];
for (;;) {
  const result = await generateText({ model, messages, stopWhen: stepCountIs(10), ...settings });
  const answers: ToolApprovalResponse[] = [];
  for (const request of result.content.filter((part) => part.type === "tool-approval-request")) {
    const { call } = request.toolCall.input as ExecInput;
    const approved = await confirm(call?.name, call?.input);
    answers.push({ type: "tool-approval-response", approvalId: request.approvalId, approved });
  }
  if (answers.length === 0) {
    console.log(result.text);
    break;
  }
  messages.push(...result.responseMessages, { role: "tool", content: answers });
}
