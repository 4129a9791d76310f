// Runs the scripts of `exec` within the SDK's order of events: first the question about approval, then the execution.

import { asSchema } from "ai";
import type { Tool as AiTool, ToolSet } from "ai";

import { InnerTool, type Outer, type Policy } from "./ai-calls.js";
import { callKey, conversationKey, deniedCalls, hasCall, isJustApproved } from "./ai-messages.js";
import { awaitsAsking, NOT_BEGUN, pauseOf, type Pause, type PauseStore } from "./ai-pauses.js";
import { Connection } from "./connection.js";
import { CellhostError, warn } from "./errors.js";
import type { Options } from "./options.js";
import { Recent } from "./recent.js";
import type { Result } from "./result.js";
import { describe, resumption, Runner } from "./runner.js";
import { Toolbox } from "./toolbox.js";
import { isStandard, schemaJson, type JsonSchema, type Tool } from "./tools.js";

export interface ExecOutput {
  text: string;
  /** Images and sounds, in base64. */
  files: { mediaType: string; data: string }[];
}

type Definition = Pick<Tool, "description" | "inputSchema" | "outputSchema">;
type Step = Pause | ExecOutput;

const MOST_CONVERSATIONS = 1024;
const MOST_SESSIONS = 32;
const CONTINUE = /^\s*\/\/ continue (\S+)\s*$/;
const LOST =
  "The paused script is no longer stored, so nothing was run now. Its earlier calls were made. " +
  "If this approval was sent before, so were the approved calls: check before you repeat them.";
const UNSEEN_POLICY =
  "the script was not run, because this toolApproval would not see its calls; " +
  "pass it as `...tools.exec.settings({ toolApproval })`";

export const continuing = (toolCallId: string) => `// continue ${toolCallId}`;

export async function define(name: string, tool: AiTool): Promise<[string, Definition]> {
  if (!tool.execute) throw new TypeError(`the tool ${name} has no execute function, so give it to the model directly`);
  const description = typeof tool.description === "string" ? tool.description : undefined;
  // The SDK's own conversion is meant for a model, and can be stricter than the schema is.
  const isConvertible = isStandard(tool.inputSchema) && tool.inputSchema["~standard"].jsonSchema;
  const inputSchema: unknown = isConvertible
    ? JSON.parse(schemaJson(tool.inputSchema, "input"))
    : await asSchema(tool.inputSchema).jsonSchema;
  const outputSchema = tool.outputSchema && ((await asSchema(tool.outputSchema).jsonSchema) as JsonSchema);
  return [name, { description, inputSchema, outputSchema }];
}

export class Scripts {
  readonly connection: Connection;
  readonly #runners = new Recent<Runner>(MOST_CONVERSATIONS);
  /** What the question about approval is not told, such as the abort signal. */
  readonly #noted = new Recent<Outer>(MOST_CONVERSATIONS);
  /** What that question has left for the execution to do. */
  readonly #plans = new Recent<(outer: Outer) => Promise<Step>>(16 * MOST_CONVERSATIONS);

  constructor(
    readonly tools: ToolSet,
    private readonly definitions: [string, Definition][],
    readonly pauses: PauseStore,
    private readonly options: Options,
  ) {
    this.connection = new Connection(options);
  }

  async describe() {
    try {
      const toolbox = this.#toolbox({ toolCallId: "", messages: [], context: {} });
      return await describe(this.connection, toolbox, this.options);
    } catch (error) {
      await this.connection.close();
      throw error;
    }
  }

  note(outer: Outer): void {
    this.#noted.set(callKey(outer), outer);
  }

  /** With `asksFirst`, the user is asked before a new script begins. */
  async needsApproval(source: string, asked: Outer, policy?: Policy, asksFirst = false): Promise<boolean> {
    const key = callKey(asked);
    const outer = { ...this.#noted.take(key), ...asked };
    // The SDK asks again when it is given the approval.
    if (isJustApproved(outer)) {
      this.#plans.set(key, (executed) => this.#carryOutApproved(source, executed, policy));
      return true;
    }
    const earlier = CONTINUE.exec(source)?.[1];
    if (!earlier && !asksFirst && !this.#mayPause(policy)) {
      this.#plans.set(key, (executed) => this.#begin(source, executed, policy));
      return false;
    }
    const step: Promise<Step> = earlier
      ? this.#takeUnasked({ ...outer, toolCallId: earlier })
      : asksFirst
        ? Promise.resolve(NOT_BEGUN)
        : this.#begin(source, outer, policy);
    const pause = await step.catch(() => undefined);
    if (pause && "calls" in pause) {
      await this.pauses.keep(outer, { ...pause, source });
      return true;
    }
    // A failure is left for the execution too, where the SDK reports it as the tool's.
    this.#plans.set(key, () => step);
    return false;
  }

  async execute(source: string, outer: Outer): Promise<ExecOutput> {
    // Two requests may carry one approval at once. Both need its plan, and only one finds the paused script.
    const plan = isJustApproved(outer) ? this.#plans.get(callKey(outer)) : this.#plans.take(callKey(outer));
    // The SDK skips the question only if a toolApproval has answered it. A call without messages is the user's own.
    if (!plan && outer.messages.length > 0) {
      warn(UNSEEN_POLICY);
      throw new CellhostError(UNSEEN_POLICY);
    }
    const step = await (plan ? plan(outer) : this.#begin(source, outer));
    if (!("calls" in step)) return step;
    // The SDK asks once for each call of a tool, so a further approval needs a further call.
    await this.pauses.keep(outer, step);
    const names = step.calls.map(({ name }) => name).join(", ");
    return said(
      `The script is paused until ${names} is approved. To ask, call exec with the source \`${continuing(outer.toolCallId)}\``,
    );
  }

  #mayPause(policy?: Policy): boolean {
    const anyAsks = Object.values(this.tools).some((tool) => tool.needsApproval);
    return anyAsks || Boolean(policy?.toolApproval) || this.connection.mcpServers.length > 0;
  }

  async #takeUnasked(earlier: Outer): Promise<Step> {
    return (hasCall(earlier) && (await this.pauses.take(earlier, awaitsAsking))) || said(LOST);
  }

  async #carryOutApproved(source: string, outer: Outer, policy?: Policy): Promise<Step> {
    const pause = await this.pauses.take(outer, (kept) => kept.source === source);
    return pause ? this.#advance(source, pause, outer, policy) : said(LOST);
  }

  async #begin(source: string, outer: Outer, policy?: Policy): Promise<Step> {
    // Without `settings`, a result of `exec` is the only way to tell the model what a denied script had done.
    const denied = policy ? [] : deniedCalls(outer.messages);
    const pauses = await Promise.all(denied.map((toolCallId) => this.pauses.take({ ...outer, toolCallId }, () => true)));
    const untold = pauses.flatMap((pause) => pause?.denial || []);
    if (untold.length === 0) return this.#advance(source, NOT_BEGUN, outer, policy);
    const advice = "This script was not run. First read about your denied one, and then send what is still needed.";
    return said([advice, ...untold].join("\n"));
  }

  async #advance(source: string, from: Pause, outer: Outer, policy?: Policy): Promise<Step> {
    const runner = this.#runner(conversationKey(outer), from.script?.store);
    const ids = from.calls.map(({ id }) => id);
    const script = from.script ? resumption(from.script.token, ids) : source;
    const result = await runner.run(script, this.#toolbox(outer, policy), { signal: outer.abortSignal });
    return pauseOf(result, runner.store, from) ?? outputOf(result);
  }

  #runner(conversation: string, store?: Record<string, string>): Runner {
    const runner =
      this.#runners.get(conversation) ?? Object.assign(new Runner(this.connection, this.options), store && { store });
    this.#runners.set(conversation, runner);
    for (const older of this.#runners.values().slice(0, -MOST_SESSIONS)) older.rest();
    return runner;
  }

  #toolbox(outer: Outer, policy?: Policy): Toolbox {
    const mayPause = this.#mayPause(policy);
    const tools = this.definitions.map(([name, definition]): [string, Tool] => {
      const call = new InnerTool(name, this.tools, outer, policy);
      return [
        name,
        { ...definition, ask: mayPause && call.needsApproval.bind(call), execute: call.execute.bind(call) },
      ];
    });
    return new Toolbox(Object.fromEntries(tools));
  }
}

const said = (text: string): ExecOutput => ({ text, files: [] });

function outputOf(result: Result): ExecOutput {
  const files = [...result.images, ...result.audio];
  return {
    text: String(result),
    files: files.map(({ mediaType, data }) => ({ mediaType, data: Buffer.from(data).toString("base64") })),
  };
}
