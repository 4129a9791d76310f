// Gives each script a stream, and keeps the store of those that have no session.

import { fromJson } from "@bufbuild/protobuf";

import { Connection } from "./connection.js";
import { ConnectionLost, Unavailable } from "./errors.js";
import { CellService, LimitsSchema } from "./generated/cellhost/v1/cell_service_pb.js";
import { IdleStreams } from "./idle-streams.js";
import type { Credentials, Options } from "./options.js";
import { Result } from "./result.js";
import { Script, type Order } from "./script.js";
import { Stream } from "./stream.js";
import { encode, type Definition } from "./toolbox.js";
import type { JsonSchema } from "./tools.js";

const big = (count?: number) => (count === undefined ? undefined : BigInt(count));

type Description = { key: string; description: string; inputSchema: JsonSchema };

export class Runner {
  readonly connection: Connection;
  /** JSON by key. */
  readonly store: Map<string, string>;
  readonly #firstStore: Record<string, string>;
  readonly #limits;
  #storeVersion = 0;
  #described?: Description;
  readonly #idle = new IdleStreams();

  constructor(
    private readonly definitions: Definition[],
    private readonly options: Options,
  ) {
    this.connection = new Connection(options);
    this.#limits = fromJson(LimitsSchema, JSON.parse(JSON.stringify(options.limits ?? {})) as Record<string, number>);
    this.store = new Map(Object.entries(options.store ?? {}).map(([key, value]) => [key, encode(value)]));
    this.#firstStore = Object.fromEntries(this.store);
  }

  /** The first description. If the host cannot give it, the connection is closed. */
  start(askingTools: string[]) {
    return this.describe(askingTools).catch((error: unknown) =>
      this.connection.close().then(() => Promise.reject(error)),
    );
  }

  async describe(askingTools: string[], own?: Credentials): Promise<Description> {
    const credentials = this.#credentialsWith(own);
    const key = JSON.stringify([askingTools, credentials]);
    if (this.#described?.key === key) return this.#described;
    const { description, inputSchemaJson } = await this.connection.call(CellService.method.describeTools, {
      tools: this.definitions,
      askingTools,
      mcpServers: this.connection.mcpServers,
      maxTokens: big(this.options.maxDescriptionTokens),
      credentials,
      credentialsComeLater: true,
      modules: Object.fromEntries(Object.keys(this.options.modules ?? {}).map((name) => [name, ""])),
    });
    return (this.#described = { key, description, inputSchema: JSON.parse(inputSchemaJson) as JsonSchema });
  }

  #credentialsWith(own?: Credentials): Record<string, string> {
    const given = Object.entries({ ...this.options.credentials, ...own });
    return Object.fromEntries(given.filter((entry): entry is [string, string] => typeof entry[1] === "string"));
  }

  run(given: Order): Promise<Result> {
    const asked = { streamOutput: Boolean(given.onOutput), returnStored: true };
    const request = { ...given.request, ...asked, maxOutputTokens: big(this.options.maxOutputTokens) };
    return this.connection.during(() => this.#run({ ...given, request }));
  }

  async #run(order: Order, mayReuse = true): Promise<Result> {
    const [version, failures] = [this.#storeVersion, this.#idle.failures];
    const idle = mayReuse ? this.#idle.take(this.#key(order)) : undefined;
    const stream = idle?.stream ?? (await this.#open(order));
    const script = new Script(stream, order);
    try {
      const result = await script.run();
      const isUpToDate = order.session || version === this.#storeVersion;
      const stored = Object.entries(result.stored);
      for (const [name, json] of stored) this.store.set(name, json);
      if (stored.length) this.#storeVersion++;
      const hasFailed = Boolean(result.calls.length ? result.outcome?.error : idle?.hasFinishedCalls);
      if (!isUpToDate) stream.close();
      else this.#idle.put({ key: this.#key(order), stream, hasFinishedCalls: hasFailed && !order.session }, failures);
      return new Result(result);
    } catch (error) {
      // A stream may break while it is idle. A script could then have run unnoticed, but not called our tools.
      const hasEffects = (order.session && this.options.server) || this.connection.mcpServers.length;
      const mayHaveActed = error instanceof ConnectionLost && hasEffects && !order.request.continuation;
      if (!idle || !(error instanceof Unavailable) || script.hasBegun || mayHaveActed) throw error;
      return this.#run(order, false);
    }
  }

  #key({ session, credentials, wallTimeMs }: Order): string {
    return JSON.stringify([session ?? this.#storeVersion, credentials, wallTimeMs]);
  }

  async #open({ session, credentials, store, wallTimeMs }: Order): Promise<Stream> {
    if (session === "") throw new TypeError("a session's name must not be empty");
    const request = {
      tools: this.definitions,
      limits: { ...this.#limits, wallTimeMs: big(wallTimeMs) ?? this.#limits.wallTimeMs },
      store: session ? { ...this.#firstStore, ...store } : Object.fromEntries(this.store),
      sessionId: session,
      modules: this.options.modules,
      mcpServers: this.connection.mcpServers,
      canApprove: true,
      credentials: this.#credentialsWith(credentials),
    };
    const open = async () => new Stream(await this.connection.client(CellService)).open(request);
    return open().catch(async (error: unknown) => {
      if (!(error instanceof ConnectionLost)) throw error;
      await this.connection.awaitRestart();
      return open();
    });
  }
}
