// A turn's events, each once and in order, over as many connections as it takes.

import { setTimeout as sleep } from "node:timers/promises";

import type { DescMessage, DescMethodUnary, MessageInitShape } from "@bufbuild/protobuf";

import type { Connection } from "./connection.js";
import { ConnectionLost, TurnError, typed, Unavailable } from "./errors.js";
import { AgentService } from "./generated/cellhost/v1/agent_service_pb.js";
import type { RunTurnRequestSchema, RunTurnResponse } from "./generated/cellhost/v1/agent_service_pb.js";

const RECONNECT_MS = 60_000;

export type Origin = { request: MessageInitShape<typeof RunTurnRequestSchema> } | { turnId: string; after: number };

export class TurnStream {
  turnId = "";
  readonly #request?: MessageInitShape<typeof RunTurnRequestSchema>;
  #sequence = 0n;
  readonly #closing = new AbortController();
  #responses?: AsyncIterator<RunTurnResponse>;
  #hasConnected = false;

  constructor(
    readonly connection: Connection,
    origin: Origin,
  ) {
    if ("request" in origin) this.#request = origin.request;
    else [this.turnId, this.#sequence] = [origin.turnId, BigInt(origin.after)];
  }

  async next(): Promise<RunTurnResponse> {
    for (;;) {
      const response = await this.#persist(() => this.#receive());
      const { event, sequence } = response;
      if (event.case === "started") this.turnId = event.value.turnId;
      // If a host was lost, its last events were not saved, and the result may have the number of one of them.
      if (event.case === "result") return response;
      if (sequence > 0n && sequence <= this.#sequence) continue;
      if (sequence > 0n) this.#sequence = sequence;
      return response;
    }
  }

  async #receive(): Promise<RunTurnResponse> {
    const responses = (this.#responses ??= await this.#open());
    const next = await responses.next().catch((error: unknown) => typed(error));
    if (!(next instanceof Error) && !next.done) {
      this.#hasConnected = true;
      return next.value;
    }
    this.#responses = undefined;
    if (this.#closing.signal.aborted) throw new TurnError("the turn is no longer followed", "canceled");
    throw next instanceof Error
      ? next
      : new ConnectionLost("the host ended the stream before the turn's result", "UNAVAILABLE");
  }

  async #open(): Promise<AsyncIterator<RunTurnResponse>> {
    const [client, { signal }] = [await this.connection.client(AgentService), this.#closing];
    const call =
      this.#request && !this.turnId
        ? client.runTurn(this.#request, { signal })
        : client.watchTurn({ turnId: this.turnId, afterSequence: this.#sequence }, { signal });
    return call[Symbol.asyncIterator]();
  }

  /** Makes a request that is safe to repeat. */
  async send<I extends DescMessage>(
    method: DescMethodUnary<I, DescMessage>,
    request: MessageInitShape<I>,
  ): Promise<void> {
    await this.#persist(() => this.connection.call(method, request));
  }

  #persist<T>(attempt: () => Promise<T>): Promise<T> {
    return this.connection.during(async () => {
      for (let giveUp, pause = 20; ; pause = Math.min(2 * pause, 2000)) {
        try {
          return await attempt();
        } catch (error) {
          giveUp ??= performance.now() + RECONNECT_MS;
          // A host that has never answered is more likely a wrong address, which should fail at once.
          const isHopeless = !this.#hasConnected || this.#closing.signal.aborted || performance.now() > giveUp;
          if (!(error instanceof Unavailable) || isHopeless) throw error;
        }
        await sleep(pause);
      }
    });
  }

  close(): void {
    this.#closing.abort();
  }
}
