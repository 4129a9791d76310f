// The SDK shows a tool none of a generation's settings, so those that should cover a script's calls pass through here.

import type { GenerateTextStepStartEvent, GenericToolApprovalFunction, ModelMessage, PrepareStepFunction } from "ai";
import type { TelemetryOptions, TimeoutConfiguration, ToolApprovalConfiguration, ToolSet } from "ai";
import type { ToolExecutionEndEvent, ToolExecutionStartEvent } from "ai";
import { resolveToolApproval } from "ai/internal";

import type { Outer, Policy } from "./ai-calls.js";
import type { Scripts } from "./ai-scripts.js";
import { askingModel, explainDenials } from "./ai-steps.js";
import { checkNames } from "./options.js";

type Context = Record<string, unknown>;
type Callback<Event> = (event: Event) => unknown;

/** These settings of `generateText` can name the tools of scripts, which are `Inner`, as well as the model's own. */
export interface Settings<Inner extends ToolSet, Direct extends ToolSet, Runtime extends Context> {
  /** Further tools, which the model calls itself. */
  tools?: Direct;
  toolApproval?: ToolApprovalConfiguration<NoInfer<Inner & Direct>, Runtime>;
  telemetry?: TelemetryOptions<Runtime, NoInfer<Inner & Direct>>;
  timeout?: TimeoutConfiguration<NoInfer<Inner & Direct>>;
  onToolExecutionStart?: Callback<ToolExecutionStartEvent<NoInfer<Inner & Direct>>>;
  onToolExecutionEnd?: Callback<ToolExecutionEndEvent<NoInfer<Inner & Direct>>>;
  onStepStart?: Callback<GenerateTextStepStartEvent>;
  prepareStep?: PrepareStepFunction<ToolSet, Runtime>;
}

const NAMES = ["tools", "toolApproval", "telemetry", "timeout", "onToolExecutionStart", "onToolExecutionEnd"];

export function settingsFor(
  scripts: Scripts,
  exec: ToolSet[string],
  given: Settings<ToolSet, ToolSet, Context>,
): object {
  checkNames(given, [...NAMES, "onStepStart", "prepareStep"]);
  // If a toolApproval of the user's replaces the one below, `exec` finds that nobody has asked it, and refuses.
  const tools = { ...given.tools, exec: { ...exec, needsApproval: false } as ToolSet[string] };
  checkApprovalNames(given.toolApproval, { ...scripts.tools, ...tools });
  // The SDK makes a new array of messages for each step, and gives that array to the step's callbacks and tools.
  const callIds = new WeakMap<ModelMessage[], string>();
  const policy = { ...given, callId: (messages) => callIds.get(messages) ?? "" } as Policy;

  const toolApproval: GenericToolApprovalFunction<ToolSet, Context, Context> = async (question) => {
    const { toolCall, messages, toolsContext, runtimeContext } = question;
    const status = await resolveToolApproval({ ...question, toolApproval: given.toolApproval });
    if (toolCall.toolName !== "exec" || status.type === "denied") return status;
    const { source } = toolCall.input as { source: string };
    const outer = { toolCallId: toolCall.toolCallId, messages, context: toolsContext.exec } as Outer;
    const asksFirst = status.type === "user-approval";
    const asks = await scripts.needsApproval(source, outer, { ...policy, runtimeContext }, asksFirst);
    return asks ? { type: "user-approval", reason: asksFirst ? status.reason : undefined } : undefined;
  };

  const prepareStep: PrepareStepFunction<ToolSet, Context> = async (step) => {
    const messages = await explainDenials(step.messages, scripts.pauses);
    const prepared = await given.prepareStep?.({ ...step, messages });
    const model = await askingModel(step.messages, scripts.pauses);
    const asking = model && ({ model, toolChoice: "auto", activeTools: ["exec"] } as const);
    return { ...prepared, messages: prepared?.messages ?? messages, ...asking };
  };

  function noting<Event extends { callId: string; messages: ModelMessage[] }>(callback?: Callback<Event>) {
    return (event: Event) => (callIds.set(event.messages, event.callId), callback?.(event));
  }

  const onStepStart = noting(given.onStepStart);
  return {
    ...given,
    tools,
    toolApproval,
    prepareStep,
    onStepStart,
    onToolExecutionStart: noting(given.onToolExecutionStart),
  };
}

function checkApprovalNames(toolApproval: unknown, tools: ToolSet): void {
  const names = typeof toolApproval === "object" ? Object.keys(toolApproval ?? {}) : [];
  const unknown = names.find((name) => !Object.hasOwn(tools, name));
  if (unknown) throw new TypeError(`toolApproval names ${unknown}, which is not a tool; for MCP tools, use rules`);
}
