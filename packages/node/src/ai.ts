// Code mode for Vercel's AI SDK: `generateText({ model, ...(await codeMode(tools)).exec.settings() })`.

import { jsonSchema } from "ai";
import type { Tool, ToolSet } from "ai";
import type { ToolsContextSettings } from "ai/internal";

import { define } from "./ai-calls.js";
import { refuseUnguarded, type AiOptions, type ExecOutput } from "./ai-scripts.js";
import { settingsFor, type Settings } from "./ai-settings.js";
import type { ExecInput } from "./ai-steps.js";
import { checkNames, OPTIONS } from "./options.js";
import { Runner } from "./runner.js";

export type { Pauses } from "./ai-earlier.js";
export { REST_OF_SCRIPT } from "./ai-steps.js";
export type { AiOptions, ExecInput, ExecOutput, Settings };

/** Its context is that of each inner tool, by name: `toolsContext: { exec: { stock: … } }`. */
type Exec<Inner extends ToolSet> = Tool<ExecInput, ExecOutput, ToolsContextSettings<Inner>["toolsContext"]>;

export type ExecTool<Inner extends ToolSet = ToolSet> = Exec<Inner> & {
  /**
   * What to give the SDK: `generateText({ model, ...tools.exec.settings({ toolApproval }) })`.
   * The result has `tools`, and the settings themselves, which must not be given again beside it.
   */
  settings<
    Direct extends ToolSet = Record<never, never>,
    Runtime extends Record<string, unknown> = Record<string, unknown>,
  >(
    settings?: Settings<Inner & { exec: Exec<Inner> }, Direct, Runtime>,
  ): { tools: Direct & { exec: Exec<Inner> }; toolApproval: () => undefined; prepareStep: () => undefined };
  /** Stops the private host now. It also stops when the program ends. */
  close(): Promise<void>;
};

/** Returns a tool set with one tool, `exec`, whose scripts call `tools`. Give the SDK its `settings`. */
export async function codeMode<Inner extends ToolSet = Record<never, never>>(
  tools: Inner = {} as Inner,
  options: AiOptions = {},
): Promise<{ exec: ExecTool<Inner> }> {
  checkNames(options, [...OPTIONS, "session", "userCredentials", "pauses"]);
  const runner = new Runner(
    await Promise.all(Object.entries(tools).map(([name, tool]) => define(name, tool))),
    options,
  );
  const { description, inputSchema } = await runner.start([]);
  const exec: Tool<ExecInput, ExecOutput> = {
    description,
    inputSchema: jsonSchema(inputSchema, { validate: readInput }),
    // The SDK shows a tool none of a generation's guards, so only the `exec` of `settings` can run a script.
    execute: async () => refuseUnguarded(),
    toModelOutput: ({ output }) => {
      const { text, files, paused, isPartial } = output;
      // The adapter's next step reads these, and the model gets only their text.
      if (paused || isPartial) return { type: "json", value: output as never };
      const parts = files.map(
        ({ mediaType, data }) => ({ type: "file", mediaType, data: { type: "data", data } }) as const,
      );
      return parts.length
        ? { type: "content", value: [{ type: "text", text }, ...parts] }
        : { type: "text", value: text };
    },
  };
  const methods = {
    settings: (settings = {}) => settingsFor({ runner, tools, options }, exec, settings),
    close: () => runner.connection.close(),
  };
  // The SDK's types depend on the tools, and the code above need not tell those apart.
  return { exec: Object.assign(exec, methods) as unknown as ExecTool<Inner> };
}

function readInput(value: unknown) {
  if (typeof (Object(value) as ExecInput).source === "string")
    return { success: true, value: value as ExecInput } as const;
  return { success: false, error: new TypeError("source must be the script, as a string") } as const;
}
