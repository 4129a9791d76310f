// Code mode for Vercel's AI SDK: `generateText({ model, tools: await codeMode(tools) })`.

import { jsonSchema } from "ai";
import type { Tool, ToolSet } from "ai";
import type { ToolsContextSettings } from "ai/internal";

import type { Outer } from "./ai-calls.js";
import { PauseStore, type Pauses } from "./ai-pauses.js";
import { define, Scripts, type ExecOutput } from "./ai-scripts.js";
import { settingsFor, type Settings } from "./ai-settings.js";
import { checkNames, OPTIONS, type Options } from "./options.js";
import type { Call } from "./result.js";

export type { ExecOutput, Pauses, Settings };

export interface AiOptions extends Options {
  /** By default, paused scripts are in this process's memory. */
  pauses?: Pauses;
}

/** Its context is that of each inner tool, by name: `toolsContext: { exec: { stock: … } }`. */
type Exec<Inner extends ToolSet> = Tool<{ source: string }, ExecOutput, ToolsContextSettings<Inner>["toolsContext"]>;

export type ExecTool<Inner extends ToolSet = ToolSet> = Exec<Inner> & {
  /**
   * Makes settings apply to the calls of scripts too: `generateText({ model, ...tools.exec.settings({ toolApproval }) })`.
   * The result has `tools`, and the settings themselves, which must not be given again beside it.
   */
  settings<
    Direct extends ToolSet = Record<never, never>,
    Runtime extends Record<string, unknown> = Record<string, unknown>,
  >(
    settings?: Settings<Inner & { exec: Exec<Inner> }, Direct, Runtime>,
  ): { tools: Direct & { exec: Exec<Inner> }; toolApproval: () => undefined; prepareStep: () => undefined };
  /** The calls that approving this call of `exec` would allow. */
  pending(toolCallId: string): Promise<Call[]>;
  /** Stops the private host now. It also stops when the program ends. */
  close(): Promise<void>;
};

/**
 * Returns a tool set with one tool, `exec`, whose scripts call `tools`. When one needs an approval, so does `exec`.
 *
 * The SDK asks whether a call needs an approval before it executes the call. So if any of the tools may need one, the
 * script runs during that question, up to its end or its first pause.
 */
export async function codeMode<Inner extends ToolSet = Record<never, never>>(
  tools: Inner = {} as Inner,
  options: AiOptions = {},
): Promise<{ exec: ExecTool<Inner> }> {
  checkNames(options, [...OPTIONS, "pauses"]);
  const definitions = await Promise.all(Object.entries(tools).map(([name, tool]) => define(name, tool)));
  const scripts = new Scripts(tools, definitions, new PauseStore(options.pauses), options);
  const { description, inputSchema } = await scripts.describe();
  const exec: Tool<{ source: string }, ExecOutput, Outer["context"]> = {
    description,
    inputSchema: jsonSchema(inputSchema, { validate: readInput }),
    onInputAvailable: (outer: Outer) => scripts.note(outer),
    needsApproval: ({ source }, outer) => scripts.needsApproval(source, outer),
    execute: ({ source }, outer: Outer) => scripts.execute(source, outer),
    toModelOutput: ({ output: { text, files } }) => {
      const parts = files.map(
        ({ mediaType, data }) => ({ type: "file", mediaType, data: { type: "data", data } }) as const,
      );
      return parts.length
        ? { type: "content", value: [{ type: "text", text }, ...parts] }
        : { type: "text", value: text };
    },
  };
  const methods = {
    settings: (settings = {}) => settingsFor(scripts, exec, settings),
    pending: async (toolCallId: string) => (await scripts.pauses.find(toolCallId))?.calls ?? [],
    close: () => scripts.connection.close(),
  };
  // The SDK's types depend on the tools, and the code above need not tell those apart.
  return { exec: Object.assign(exec, methods) as unknown as ExecTool<Inner> };
}

function readInput(value: unknown) {
  const { source } = Object(value) as { source?: unknown };
  if (typeof source === "string") return { success: true, value: { source } } as const;
  return { success: false, error: new TypeError("source must be the script, as a string") } as const;
}
