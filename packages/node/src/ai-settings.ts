// The SDK shows a tool none of a generation's settings, so those that should cover a script's calls pass through here.

import { wrapLanguageModel } from "ai";
import type { GenerateTextStepStartEvent, GenericToolApprovalFunction, ModelMessage, PrepareStepFunction } from "ai";
import type { TelemetryOptions, TimeoutConfiguration, ToolApprovalConfiguration, ToolSet } from "ai";
import type { ToolExecutionEndEvent, ToolExecutionStartEvent } from "ai";
import { resolveLanguageModel, resolveToolApproval } from "ai/internal";

import type { Outer, Policy } from "./ai-calls.js";
import { execute, refuseUnguarded, type Adapter } from "./ai-scripts.js";
import { aroundTheModel, conversationOf, modelThatCalls, nextCalls, type ExecInput } from "./ai-steps.js";
import { ForTheProgram } from "./errors.js";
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

export function settingsFor(adapter: Adapter, exec: object, given: Settings<ToolSet, ToolSet, Context>): object {
  checkNames(given, [...NAMES, "onStepStart", "prepareStep"]);
  // The SDK makes a new array of messages for each step, and gives that array to the step's callbacks and tools.
  const callIds = new WeakMap<ModelMessage[], string>();
  // By the input of each call of `exec`. One is missing if a toolApproval of the user's has replaced the one below.
  const policies = new WeakMap<ExecInput, Policy>();

  function run(input: ExecInput, outer: Outer) {
    return execute(adapter, input, outer, policies.get(input) ?? refuseUnguarded());
  }

  const tools = { ...given.tools, exec: { ...exec, execute: run } as ToolSet[string] };
  checkApprovalNames(given.toolApproval, { ...adapter.tools, ...tools });
  const asking = Object.keys(adapter.tools).filter((name) => mayAsk(adapter.tools, name, given.toolApproval));

  const toolApproval: GenericToolApprovalFunction<ToolSet, Context, Context> = async (question) => {
    const status = await resolveToolApproval({ ...question, toolApproval: given.toolApproval });
    if (question.toolCall.toolName !== "exec" || status.type === "denied") return status;
    const input = question.toolCall.input as ExecInput;
    const callId = (messages: ModelMessage[]) => callIds.get(messages) ?? "";
    policies.set(input, { ...given, callId, runtimeContext: question.runtimeContext } as Policy);
    if (input.call) return "user-approval";
    return input.answers ? undefined : status;
  };

  const prepareStep: PrepareStepFunction<ToolSet, Context> = async (step) => {
    for (const part of step.steps.at(-1)?.content ?? []) {
      if (part.type === "tool-error" && part.error instanceof ForTheProgram) throw part.error.cause;
    }
    const prepared = await given.prepareStep?.(step);
    const calls = nextCalls(step.messages, Boolean(adapter.options.pauses));
    if (calls.length) return { ...prepared, model: modelThatCalls(calls), toolChoice: "auto", activeTools: ["exec"] };
    const { description } = await describe(adapter, asking, step);
    const middleware = aroundTheModel(conversationOf([...step.initialMessages, ...step.responseMessages]), description);
    return {
      ...prepared,
      model: wrapLanguageModel({ model: resolveLanguageModel(prepared?.model ?? step.model), middleware }),
    };
  };

  function noting<Event extends { callId: string; messages: ModelMessage[] }>(callback?: Callback<Event>) {
    return (event: Event) => {
      callIds.set(event.messages, event.callId);
      return callback?.(event);
    };
  }

  const [onStepStart, onToolExecutionStart] = [noting(given.onStepStart), noting(given.onToolExecutionStart)];
  const timeout = typeof given.timeout === "object" && { timeout: withoutExec(given.timeout, given.tools) };
  return { ...given, ...timeout, tools, toolApproval, prepareStep, onStepStart, onToolExecutionStart };
}

/** The description with the MCP tools that this user's credentials give. */
async function describe(
  { runner, options }: Adapter,
  asking: string[],
  step: { runtimeContext: unknown; messages: ModelMessage[] },
) {
  const { runtimeContext, messages } = step;
  const own = runner.connection.mcpServers.length && (await options.userCredentials?.({ runtimeContext, messages }));
  // A credential that has expired must not end the whole chat. A script gets that error.
  return own ? runner.describe(asking, own).catch(() => runner.describe(asking)) : runner.describe(asking);
}

/** `toolMs` is for each call, and not for a whole script. The host keeps `execMs`, since it can say what had been done. */
function withoutExec(
  { toolMs, tools, ...others }: Exclude<TimeoutConfiguration<ToolSet>, number>,
  direct: ToolSet = {},
) {
  const forDirect = Object.fromEntries(Object.keys(direct).map((name) => [`${name}Ms`, toolMs]));
  return { ...others, tools: { ...forDirect, ...tools, execMs: undefined } };
}

function mayAsk(tools: ToolSet, name: string, toolApproval: unknown): boolean {
  if (typeof toolApproval === "function") return true;
  const status = (toolApproval as Record<string, { type?: string } | string> | undefined)?.[name];
  if (status === undefined) return Boolean(tools[name]?.needsApproval);
  return typeof status === "function" || (typeof status === "string" ? status : status.type) === "user-approval";
}

function checkApprovalNames(toolApproval: unknown, tools: ToolSet): void {
  const names = typeof toolApproval === "object" ? Object.keys(toolApproval ?? {}) : [];
  const unknown = names.find((name) => !Object.hasOwn(tools, name));
  if (unknown) throw new TypeError(`toolApproval names ${unknown}, which is not a tool; for MCP tools, use rules`);
}
