import { Connection } from "./connection.js";
import { checkNames, OPTIONS, type Options, type RunOptions } from "./options.js";
import type { Result } from "./result.js";
import { describe, resumption, Runner } from "./runner.js";
import { Toolbox } from "./toolbox.js";
import type { JsonSchema, Tools } from "./tools.js";

export interface CodeModeOptions<Schemas> extends Options {
  tools?: Tools<Schemas>;
}

export interface ResumeOptions extends RunOptions {
  /** The ids of the calls that may run. */
  approve?: readonly string[];
  /** The message that the other calls throw. */
  reason?: string;
}

const RUN_OPTIONS = ["signal", "onOutput", "onCall"];

/** Runs scripts that call your tools. The scripts share one store, so use one of these for each conversation. */
export class CodeMode {
  /** For the model: the rules of a script, and the declarations of the tools. */
  readonly description: string;
  /** For the model: the JSON Schema of an object whose `source` is the script. */
  readonly inputSchema: JsonSchema;
  readonly #connection: Connection;
  readonly #toolbox: Toolbox;
  readonly #runner: Runner;

  static async start<Schemas>(options: CodeModeOptions<Schemas> = {}): Promise<CodeMode> {
    checkNames(options, ["tools", ...OPTIONS]);
    const toolbox = new Toolbox(options.tools as Tools | undefined);
    const connection = new Connection(options);
    try {
      return new CodeMode(
        connection,
        toolbox,
        new Runner(connection, options),
        await describe(connection, toolbox, options),
      );
    } catch (error) {
      await connection.close();
      throw error;
    }
  }

  private constructor(
    connection: Connection,
    toolbox: Toolbox,
    runner: Runner,
    exec: Awaited<ReturnType<typeof describe>>,
  ) {
    this.#connection = connection;
    this.#toolbox = toolbox;
    this.#runner = runner;
    this.description = exec.description;
    this.inputSchema = exec.inputSchema;
  }

  /** A copy of what scripts have kept with store(). */
  get store(): Record<string, unknown> {
    return Object.fromEntries(Object.entries(this.#runner.store).map(([key, json]) => [key, JSON.parse(json)]));
  }

  /** Runs a script until it ends or needs an approval. A script's failure is in the result, and is not thrown. */
  async run(source: string, options: RunOptions = {}): Promise<Result> {
    if (typeof source !== "string") throw new TypeError("the script must be a string");
    checkNames(options, RUN_OPTIONS);
    return this.#runner.run(source, this.#toolbox, options);
  }

  /** Continues a paused script. Resuming a token again runs nothing, and returns where its script stands. */
  async resume(token: string, options: ResumeOptions = {}): Promise<Result> {
    checkNames(options, ["approve", "reason", ...RUN_OPTIONS]);
    return this.#runner.run(resumption(token, options.approve ?? [], options.reason), this.#toolbox, options);
  }

  /** Stops running scripts, and the private host. */
  close(): Promise<void> {
    return this.#connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
