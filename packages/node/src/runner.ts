// Runs scripts that share a store, on a session that it opens again when it must.

import { fromJson } from "@bufbuild/protobuf";

import { Cell, type Resumption } from "./cell.js";
import type { Connection } from "./connection.js";
import { ConnectionLost, InvalidRequest, warn } from "./errors.js";
import { CellService, LimitsSchema } from "./generated/cellhost/v1/cell_service_pb.js";
import type { Limits, Options, RunOptions } from "./options.js";
import type { Result } from "./result.js";
import { Session } from "./session.js";
import { decodeToken } from "./token.js";
import type { Toolbox } from "./toolbox.js";
import type { JsonSchema } from "./tools.js";

export async function describe(connection: Connection, toolbox: Toolbox, options: Options) {
  const { description, inputSchemaJson } = await connection.call(CellService.method.describeTools, {
    tools: toolbox.definitions,
    mcpServers: connection.mcpServers,
    maxTokens: options.maxDescriptionTokens === undefined ? undefined : BigInt(options.maxDescriptionTokens),
    credentials: options.credentials,
  });
  return { description, inputSchema: JSON.parse(inputSchemaJson) as JsonSchema };
}

export function resumption(
  token: string,
  approve: readonly string[],
  reason = "the call was not approved",
): Resumption {
  const decoded = decodeToken(token);
  const unknown = [...approve].find((id) => !decoded.asked.includes(id));
  if (unknown !== undefined) {
    const message = `approve takes a list of the ids in paused.calls, and ${JSON.stringify(unknown)} is not one`;
    throw new InvalidRequest(message, "INVALID_ARGUMENT", "UNKNOWN_ID");
  }
  return { token: decoded, approve: new Set(approve), reason };
}

export class Runner {
  /** JSON by key, as of the last script that may have changed it. */
  store: Record<string, string>;
  readonly #connection: Connection;
  readonly #options: Options;
  readonly #limits;
  #session?: Session;
  #opening?: Promise<Session>;

  constructor(connection: Connection, options: Options) {
    this.#connection = connection;
    this.#options = options;
    this.#limits = fromJson(LimitsSchema, JSON.parse(JSON.stringify(options.limits ?? {})) as Record<string, number>);
    this.store = Object.fromEntries(
      Object.entries(options.store ?? {}).map(([key, value]) => [key, JSON.stringify(value)]),
    );
  }

  /** Every toolbox that a runner gets must have the same definitions. */
  run(script: string | Resumption, toolbox: Toolbox, options: RunOptions): Promise<Result> {
    const hasServers = this.#connection.mcpServers.length > 0;
    const maxOutputTokens = this.#options.maxOutputTokens ?? 10_000;
    const order = { ...options, script, toolbox, mayPause: toolbox.mayAsk || hasServers, maxOutputTokens };
    return this.#connection.during(async () => {
      for (let isRetry = false; ; isRetry = true) {
        const cell = new Cell(await this.open(toolbox), order);
        try {
          return await cell.run();
        } catch (error) {
          // A session may have broken just before the run. Only MCP servers could have been called without our knowing.
          if (isRetry || !(error instanceof ConnectionLost) || cell.cellId || hasServers) throw error;
        } finally {
          this.store = cell.store ?? this.store;
        }
      }
    });
  }

  async open(toolbox: Toolbox): Promise<Session> {
    if (this.#session?.isUsable) return this.#session;
    this.#opening ??= this.#connection.during(() => this.#openNew(toolbox)).finally(() => (this.#opening = undefined));
    return this.#opening;
  }

  async #openNew(toolbox: Toolbox): Promise<Session> {
    this.rest();
    const open = () =>
      Session.open(this.#connection, {
        tools: toolbox.definitions,
        limits: this.#limits,
        store: this.store,
        failStalledCells: true,
        mcpServers: this.#connection.mcpServers,
        canApprove: true,
        credentials: this.#options.credentials,
      });
    const session = await open().catch(async (error: unknown) => {
      if (!(error instanceof ConnectionLost)) throw error;
      await this.#connection.awaitRestart();
      return open();
    });
    for (const [name, asked] of Object.entries(this.#options.limits ?? {})) {
      const granted = Number(session.opened.limits?.[name as keyof Limits]);
      if (granted < asked) warn(`the host lowered the limit ${name} from ${asked} to ${granted}`);
    }
    for (const name of session.opened.unavailableMcpServers) {
      warn(`the MCP server ${name} cannot be reached, so its tools are missing`);
    }
    return (this.#session = session);
  }

  /** Gives the session up once its scripts have ended. The next script opens another, with the same store. */
  rest(): void {
    this.#session?.retire();
    this.#session = undefined;
  }
}
