// Prepares a step of the SDK's loop for what happened to scripts before it: a denial, or a further pause.

import { generateId, simulateReadableStream } from "ai";
import type { LanguageModel, ModelMessage, ToolContent } from "ai";

import { deniedCalls, toolParts } from "./ai-messages.js";
import { awaitsAsking, type PauseStore } from "./ai-pauses.js";
import { continuing } from "./ai-scripts.js";

/** The SDK answers a denied call itself, as if nothing had run. This adds what had run. */
export async function explainDenials(messages: ModelMessage[], pauses: PauseStore): Promise<ModelMessage[]> {
  const denials = new Map<string, string>();
  for (const id of deniedCalls(messages)) denials.set(id, await pauses.deny({ messages, toolCallId: id }));

  function explain(part: ToolContent[number]): ToolContent[number] {
    const denial = part.type === "tool-result" && denials.get(part.toolCallId);
    if (!denial) return part;
    const extend = (text = "The call was denied.") => (text.endsWith(denial) ? text : `${text}\n${denial}`);
    const { output } = part;
    if (output.type === "execution-denied") return { ...part, output: { ...output, reason: extend(output.reason) } };
    // A denial has this form once it has been through the messages of a UI.
    return output.type === "error-text" ? { ...part, output: { ...output, value: extend(output.value) } } : part;
  }

  return messages.map((each) => (each.role === "tool" ? { ...each, content: each.content.map(explain) } : each));
}

/** If scripts have paused again, a stand-in for the model that calls `exec` for them, so that the SDK asks the user. */
export async function askingModel(messages: ModelMessage[], pauses: PauseStore): Promise<LanguageModel | undefined> {
  const content: { type: "tool-call"; toolCallId: string; toolName: string; input: string }[] = [];
  for (const part of toolParts(messages.slice(-1))) {
    const pause = part.type === "tool-result" && part.toolName === "exec" && (await pauses.find(part.toolCallId));
    if (!pause || !awaitsAsking(pause)) continue;
    const input = JSON.stringify({ source: continuing(part.toolCallId) });
    content.push({ type: "tool-call", toolCallId: `call_${generateId()}`, toolName: "exec", input });
  }
  if (content.length === 0) return undefined;
  const ending = {
    finishReason: { unified: "tool-calls", raw: undefined },
    usage: {
      inputTokens: { total: 0, noCache: 0, cacheRead: 0, cacheWrite: 0 },
      outputTokens: { total: 0, text: 0, reasoning: 0 },
    },
  } as const;
  const chunks = [...content, { type: "finish", ...ending } as const];
  return {
    specificationVersion: "v4",
    provider: "cellhost",
    modelId: "continue",
    // It reads no files, so the SDK need not download any.
    supportedUrls: { "*/*": [/^/] },
    doGenerate: async () => ({ content, ...ending, warnings: [] }),
    doStream: async () => ({ stream: simulateReadableStream({ chunks }) }),
  };
}
