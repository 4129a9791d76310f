// Puts a paused script's calls to the user, in steps of the SDK's loop that do not use the model.
//
// When `exec` returns a pause, the next step has one question for each waiting call: a call of `exec` that needs an
// approval. The step after the answers has a call that resumes the script. So all state is in the messages, and each
// question has an id of its own. The model is shown none of this, but only its own call with the script's last result.

import { randomUUID } from "node:crypto";

import { simulateReadableStream } from "ai";
import type { LanguageModel, LanguageModelMiddleware, ModelMessage } from "ai";

import type { ExecOutput } from "./ai-scripts.js";
import { parseLeniently, type Call } from "./result.js";
import type { Decision } from "./script.js";

/** As the `reason` of an approval or a denial, or its end, it covers the script's later calls to the same tool. */
export const REST_OF_SCRIPT = "for the rest of the script";

const STOPPED =
  "The script was stopped with its request. Any of its calls may have been made, so check before a repeat.";

/** The input of `exec`. The model writes only `source`. */
export interface ExecInput {
  source: string;
  conversation?: string;
  /** In a step of the adapter, the id of the model's call that began the script. */
  script?: string;
  token?: string;
  /** In a request for an approval, the script's call that waits for it. */
  call?: Call;
  answers?: Decision[];
}

type Prompt = Parameters<NonNullable<LanguageModelMiddleware["transformParams"]>>[0]["params"]["prompt"];
type Part = { type: string; toolName?: string; input?: unknown };

const partsOf = (messages: ModelMessage[]) =>
  messages.flatMap(({ content }) => (typeof content === "string" ? [] : [...content]));

const inputOf = (part?: Part) =>
  part?.type === "tool-call" && part.toolName === "exec" ? (Object(part.input) as ExecInput) : undefined;

export function conversationOf(messages: ModelMessage[]): string {
  const inputs = partsOf(messages).map(inputOf);
  return inputs.findLast((input) => input?.conversation)?.conversation ?? randomUUID();
}

/** A script's output, if that script has not ended. */
function unfinished(output?: unknown): ExecOutput | undefined {
  const { type, value } = Object(output) as { type?: string; value?: ExecOutput };
  return type === "json" && (value?.paused || value?.isPartial) ? value : undefined;
}

/** What the latest step calls for. */
export function nextCalls(messages: ModelMessage[], hasEarlierPauses: boolean): ExecInput[] {
  const parts = partsOf(messages.slice(messages.findLastIndex(({ role }) => role === "assistant")));
  const calls = new Map(parts.flatMap((part) => (part.type === "tool-call" ? [[part.toolCallId, part]] : [])));
  const asked = new Map(
    parts.flatMap((part) => (part.type === "tool-approval-request" ? [[part.toolCallId, part]] : [])),
  );
  const said = new Map(
    parts.flatMap((part) => (part.type === "tool-approval-response" ? [[part.approvalId, part]] : [])),
  );
  // A user who writes in place of an answer is not asked again.
  const hasMovedOn = messages.at(-1)?.role === "user";
  const questions: ExecInput[] = [];
  const resumptions = new Map<string | undefined, ExecInput>();
  for (const { toolCallId, output } of parts.filter((part) => part.type === "tool-result")) {
    const given = inputOf(calls.get(toolCallId));
    if (!given) continue;
    const { call, ...about } = given;
    const response = said.get(asked.get(toolCallId)?.approvalId ?? "");
    const { paused, isPartial } = unfinished(output) ?? {};
    if (call) {
      const approved = Boolean(response?.approved) && (output.type === "text" || output.type === "json");
      const reason = response?.approved === approved ? response.reason : undefined;
      const resumption = resumptions.get(about.token) ?? { ...about, answers: [] };
      resumption.answers?.push({ id: call.id, approved, reason, restOfScript: reason?.endsWith(REST_OF_SCRIPT) });
      resumptions.set(about.token, resumption);
    } else if (isPartial && about.answers) {
      // The script has gone on without its request, and a repeat gets its outcome.
      resumptions.set(about.token, about);
    } else if (paused && !hasMovedOn) {
      const { token, conversation } = paused;
      const script = about.script ?? toolCallId;
      questions.push(...paused.calls.map((waiting) => ({ source: "", conversation, script, token, call: waiting })));
    } else if (hasEarlierPauses && !about.conversation && response?.approved === false) {
      questions.push({ source: `// continue ${toolCallId}`, conversation: "earlier", script: toolCallId, answers: [] });
    }
  }
  return [...questions, ...resumptions.values()];
}

/** A stand-in for the model, which makes these calls of `exec`. */
export function modelThatCalls(inputs: ExecInput[]): LanguageModel {
  const content = inputs.map((input) => {
    const toolCallId = `call_${randomUUID().replaceAll("-", "")}`;
    return { type: "tool-call", toolCallId, toolName: "exec", input: JSON.stringify(input) } as const;
  });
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
    modelId: "approvals",
    // It reads no files, so the SDK need not download any.
    supportedUrls: { "*/*": [/^/] },
    doGenerate: async () => ({ content, ...ending, warnings: [] }),
    doStream: async () => ({
      stream: simulateReadableStream({ chunks, initialDelayInMs: null, chunkDelayInMs: null }),
    }),
  };
}

/** Keeps the adapter's steps from the real model, and adds the conversation's id to each of its calls of `exec`. */
export function aroundTheModel(conversation: string, description: string): LanguageModelMiddleware {
  function mark<Given extends Part>(part: Given): Given {
    if (!inputOf(part)) return part;
    const { source } = Object(parseLeniently(part.input as string)) as ExecInput;
    return { ...part, input: JSON.stringify({ source, conversation }) };
  }

  return {
    transformParams: async ({ params }) => {
      const tools = params.tools?.map((tool) => (tool.name === "exec" ? { ...tool, description } : tool));
      return { ...params, tools, prompt: fold(params.prompt) };
    },
    wrapGenerate: async ({ doGenerate }) => {
      const result = await doGenerate();
      return { ...result, content: result.content.map(mark) };
    },
    wrapStream: async ({ doStream }) => {
      const result = await doStream();
      const marking = new TransformStream({ transform: (part: Part, next) => next.enqueue(mark(part)) });
      return { ...result, stream: result.stream.pipeThrough(marking) };
    },
  };
}

/** The prompt without the adapter's steps, and with each script's last result as that of the model's call. */
function fold(prompt: Prompt): Prompt {
  const results = new Map<string | undefined, { output?: unknown }>();
  const steps = new Map<string | undefined, ExecInput>();

  function keep(part: Part & { toolCallId?: string; output?: unknown }): object[] {
    const [given, step] = [inputOf(part), steps.get(part.toolCallId)];
    if (given && results.has(given.script)) steps.set(part.toolCallId, given);
    else if (part.type !== "tool-result") return [given ? { ...part, input: { source: given.source } } : part];
    else if (step?.answers) Object.assign(results.get(step.script) ?? {}, { output: forModel(part) });
    else if (!step) {
      const copy = { ...part, output: forModel(part) };
      results.set(part.toolCallId, copy);
      return [copy];
    }
    return [];
  }

  return prompt.flatMap((message) => {
    if (message.role !== "assistant" && message.role !== "tool") return [message];
    const content = message.content.flatMap(keep);
    return content.length ? [{ ...message, content } as Prompt[number]] : [];
  });
}

function forModel({ toolName, output }: Part & { output?: unknown }): unknown {
  const { text, isPartial } = (toolName === "exec" && unfinished(output)) || {};
  return text === undefined ? output : { type: "text", value: isPartial ? `${text}${STOPPED}` : text };
}
