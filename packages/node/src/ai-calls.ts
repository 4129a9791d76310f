// Makes a script's calls as the AI SDK makes a model's: with validation, approval, callbacks and telemetry.

import { asSchema } from "ai";
import type { TelemetryOptions, Tool, ToolExecutionEndEvent, ToolExecutionOptions, ToolSet } from "ai";
import type { ToolApprovalConfiguration, ToolExecutionStartEvent, TimeoutConfiguration, ToolResultPart } from "ai";
import { createTelemetryDispatcher, mergeAbortSignals, mergeCallbacks, resolveToolApproval } from "ai/internal";

import { Declined, ForTheProgram } from "./errors.js";
import { withNumbers } from "./json.js";
import type { Definition } from "./toolbox.js";
import { isStandard, schemaJson, type Invocation } from "./tools.js";

/** What the SDK gives `exec`. Its context is that of each inner tool, by name. */
export type Outer = ToolExecutionOptions<Record<string, unknown> | undefined>;

/** The settings of a generation that also apply to the calls of its scripts. */
export interface Policy {
  toolApproval?: ToolApprovalConfiguration<ToolSet, unknown>;
  telemetry?: TelemetryOptions;
  timeout?: TimeoutConfiguration<ToolSet>;
  onToolExecutionStart?: (event: ToolExecutionStartEvent) => PromiseLike<void> | void;
  onToolExecutionEnd?: (event: ToolExecutionEndEvent) => PromiseLike<void> | void;
  runtimeContext?: unknown;
  /** The id of the generation. It is known only once `exec` has been given these messages. */
  callId(messages: Outer["messages"]): string;
}

export async function define(name: string, tool: Tool): Promise<Definition> {
  if (!tool.execute) throw new TypeError(`the tool ${name} has no execute function, so give it to the model directly`);
  // The SDK's own conversion is meant for a model, and can be stricter than the schema is.
  const isConvertible = isStandard(tool.inputSchema) && tool.inputSchema["~standard"].jsonSchema;
  const outputSchema = tool.toModelOutput ? undefined : tool.outputSchema;
  return {
    name,
    description: typeof tool.description === "string" ? tool.description : undefined,
    inputSchemaJson: schemaJson(
      isConvertible ? tool.inputSchema : await asSchema(tool.inputSchema).jsonSchema,
      "input",
    ),
    outputSchemaJson: schemaJson(outputSchema && (await asSchema(outputSchema).jsonSchema), "output"),
  };
}

export class InnerTool {
  readonly #tool: Tool;

  constructor(
    private readonly name: string,
    private readonly tools: ToolSet,
    private readonly outer: Outer,
    private readonly policy: Policy,
    private readonly onProgress: (progress: { toolCallId: string; toolName: string; output: unknown }) => void,
  ) {
    this.#tool = tools[name] as Tool;
  }

  async ask(value: unknown, { invocationId }: Invocation): Promise<boolean> {
    return this.#consult(await this.#toolCall(value, invocationId));
  }

  async execute(value: unknown, { invocationId, signal, approved }: Invocation): Promise<unknown> {
    const toolCall = await this.#toolCall(value, invocationId);
    // The policy may have come to deny the call while it waited.
    if (approved) await this.#consult(toolCall);
    const { messages, experimental_sandbox } = this.outer;
    const context = await checked(this.#tool.contextSchema, this.outer.context?.[this.name]).catch(raise);
    const abortSignal = mergeAbortSignals(signal, this.#timeoutMs());
    const options = { toolCallId: invocationId, messages, abortSignal, context, experimental_sandbox };
    try {
      await this.#tool.onInputStart?.(options);
      await this.#tool.onInputAvailable?.({ ...options, input: toolCall.input });
    } catch (error) {
      raise(error);
    }
    const onValue = (output: unknown) => this.onProgress({ toolCallId: invocationId, toolName: this.name, output });
    const execute = async () => lastValue(await this.#tool.execute?.(toolCall.input, options), onValue);
    const event = { callId: this.policy.callId(messages), toolCall, messages, toolContext: context };
    const output = await observed(this.policy, event as ToolExecutionStartEvent, execute);
    if (!this.#tool.toModelOutput) return output;
    // What a tool hides from the model, a script must not be able to print.
    const shown = async () => this.#tool.toModelOutput?.({ toolCallId: invocationId, input: toolCall.input, output });
    return forScript(await shown().catch(raise));
  }

  async #toolCall(value: unknown, toolCallId: string) {
    const input = await checked(this.#tool.inputSchema, value);
    return { type: "tool-call", toolCallId, toolName: this.name, input } as const;
  }

  /** Says whether the user must be asked, and throws if the call is denied. */
  async #consult(toolCall: { type: "tool-call"; toolCallId: string; toolName: string; input: unknown }) {
    const { type, reason } = await resolveToolApproval({
      tools: this.tools,
      toolCall,
      toolApproval: this.policy.toolApproval,
      messages: this.outer.messages,
      toolsContext: this.outer.context ?? {},
      runtimeContext: this.policy.runtimeContext,
    }).catch(raise);
    if (type === "denied") throw new Declined(reason);
    return type === "user-approval";
  }

  #timeoutMs(): number | undefined {
    const timeout = this.policy.timeout;
    return typeof timeout === "object" ? (timeout.tools?.[`${this.name}Ms`] ?? timeout.toolMs) : undefined;
  }
}

/** Outside a tool's `execute`, the SDK throws an error to the program, and does not show it to the model. */
export function raise(cause: unknown): never {
  throw new ForTheProgram("the script was stopped by an error in the program", { cause });
}

async function observed(policy: Policy, start: ToolExecutionStartEvent, execute: () => Promise<unknown>) {
  const telemetry = createTelemetryDispatcher({ telemetry: policy.telemetry });
  const { toolCall } = start;
  // Telemetry gets only the parts of the context that `includeToolsContext` names.
  const included = policy.telemetry?.includeToolsContext as Record<string, Record<string, boolean>> | undefined;
  const entries = Object.entries(start.toolContext ?? {}).filter(([key]) => included?.[toolCall.toolName]?.[key]);
  const toolContext = Object.fromEntries(entries);
  const traced = { ...start, toolContext };

  async function end(
    toolOutput: { type: "tool-result" | "tool-error"; output?: unknown; error?: unknown },
    began: number,
  ) {
    const event = { ...start, toolOutput: { ...toolCall, ...toolOutput }, toolExecutionMs: performance.now() - began };
    await mergeCallbacks(policy.onToolExecutionEnd)(event as ToolExecutionEndEvent);
    await telemetry.onToolExecutionEnd?.({ ...event, toolContext } as ToolExecutionEndEvent);
  }

  async function report() {
    await mergeCallbacks(policy.onToolExecutionStart)(start);
    await telemetry.onToolExecutionStart?.(traced);
    const began = performance.now();
    try {
      const output = await (telemetry.executeTool?.({ ...traced, toolCallId: toolCall.toolCallId, execute }) ??
        execute());
      await end({ type: "tool-result", output }, began);
      return output;
    } catch (error) {
      await end({ type: "tool-error", error }, began);
      throw error;
    }
  }

  return telemetry.runInTracingChannelSpan?.({ type: "executeTool", event: traced, execute: report }) ?? report();
}

function forScript(output: ToolResultPart["output"] | undefined): unknown {
  if (output?.type === "execution-denied") throw new Declined(output.reason);
  if (output?.type === "error-text") throw new Error(output.value);
  if (output?.type === "error-json") throw new Error(JSON.stringify(output.value));
  if (output?.type !== "content") return output?.value;
  // A file gets the form that a script can pass to image().
  return output.value.map((part) => {
    if (!("mediaType" in part && "data" in part)) return part;
    const data = typeof part.data === "object" && part.data.type === "data" ? part.data.data : part.data;
    return { type: part.mediaType.startsWith("image") ? "image" : "file", data, mimeType: part.mediaType };
  });
}

/** A generator's last value is its result. */
async function lastValue(output: unknown, onValue: (value: unknown) => void): Promise<unknown> {
  if (!(Symbol.asyncIterator in Object(output))) return output;
  let last: unknown;
  for await (last of output as AsyncIterable<unknown>) onValue(last);
  return last;
}

async function checked(schema: Tool["inputSchema"] | undefined, value: unknown): Promise<unknown> {
  const result = await (schema && asSchema(schema).validate?.(value));
  if (!result || result.success) return result ? result.value : value;
  const rounded = withNumbers(value);
  if (rounded === undefined) throw result.error;
  return checked(schema, rounded);
}
