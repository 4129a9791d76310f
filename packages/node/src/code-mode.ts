import { parse } from "./json.js";
import { checkNames, OPTIONS, type Options, type RunOptions } from "./options.js";
import type { Result } from "./result.js";
import { Runner } from "./runner.js";
import { resuming } from "./script.js";
import { define, toolboxOf, type Toolbox } from "./toolbox.js";
import type { JsonSchema, Tools } from "./tools.js";

export interface CodeModeOptions<Schemas> extends Options {
  tools?: Tools<Schemas>;
}

export interface ResumeOptions extends RunOptions {
  /** The ids of the calls that may run. */
  approve?: readonly string[];
  /** The message that the other calls throw. */
  reason?: string;
  /** The ids of the calls whose answer, yes or no, also covers the script's later calls to the same tool. */
  restOfScript?: readonly string[];
}

const RUN_OPTIONS = ["session", "credentials", "signal", "onOutput", "onCall"];

/** Runs scripts that call your tools. Those without a `session` share one store. */
export class CodeMode {
  readonly #runner: Runner;
  readonly #toolbox: Toolbox;

  static async start<Schemas>(options: CodeModeOptions<Schemas> = {}): Promise<CodeMode> {
    checkNames(options, ["tools", ...OPTIONS]);
    const tools = (options.tools ?? {}) as Tools;
    const runner = new Runner(define(tools), options);
    const { description, inputSchema } = await runner.start(Object.keys(tools).filter((name) => tools[name]?.ask));
    return new CodeMode(runner, toolboxOf(tools), description, inputSchema);
  }

  private constructor(
    runner: Runner,
    toolbox: Toolbox,
    /** For the model: the rules of a script, and the declarations of the tools. */
    readonly description: string,
    /** For the model: the JSON Schema of an object whose `source` is the script. */
    readonly inputSchema: JsonSchema,
  ) {
    this.#runner = runner;
    this.#toolbox = toolbox;
  }

  /** A copy of what scripts without a `session` have kept with store(). */
  get store(): Record<string, unknown> {
    return Object.fromEntries([...this.#runner.store].map(([key, json]) => [key, parse(json)]));
  }

  /** Runs a script until it ends or needs an approval. A script's failure is in the result, and is not thrown. */
  async run(source: string, options: RunOptions = {}): Promise<Result> {
    if (typeof source !== "string") throw new TypeError("the script must be a string");
    checkNames(options, RUN_OPTIONS);
    return this.#runner.run({ ...options, request: { source }, toolbox: this.#toolbox });
  }

  /** Continues a paused script. Resuming a token again runs nothing, and returns where its script stands. */
  async resume(token: string, options: ResumeOptions = {}): Promise<Result> {
    checkNames(options, ["approve", "reason", "restOfScript", ...RUN_OPTIONS]);
    const [approved, lasting] = [new Set(options.approve), new Set(options.restOfScript)];
    const ids = [...new Set([...approved, ...lasting])];
    const decisions = ids.map((id) => ({ id, approved: approved.has(id), restOfScript: lasting.has(id) }));
    return this.#runner.run({
      ...options,
      request: resuming(token, decisions, options.reason),
      toolbox: this.#toolbox,
    });
  }

  /** Stops running scripts, and the private host. */
  close(): Promise<void> {
    return this.#runner.connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
