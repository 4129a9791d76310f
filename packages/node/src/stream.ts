// One `Session` stream. It runs one script at a time, so to close it is to stop that script.

import { PassThrough } from "node:stream";

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Client } from "@connectrpc/connect";

import { ConnectionLost, LimitExceeded, refusal, typed, warn } from "./errors.js";
import type * as api from "./generated/cellhost/v1/cell_service_pb.js";

export type Request = NonNullable<MessageInitShape<typeof api.SessionRequestSchema>["request"]>;

/** More than a request takes besides its one long text. */
const ENVELOPE_BYTES = 1 << 16;

export class Stream {
  isOpen = true;
  #mostBytes = Infinity;
  readonly #requests = new PassThrough({ objectMode: true });
  readonly #closing = new AbortController();
  readonly #responses: AsyncIterator<api.SessionResponse>;
  /** A read is always under way, so that the end of an idle stream is noticed. */
  #next: Promise<api.SessionResponse | Error>;

  constructor(client: Client<typeof api.CellService>) {
    this.#responses = client.session(this.#requests, { signal: this.#closing.signal })[Symbol.asyncIterator]();
    this.#next = this.#read();
  }

  async open(value: MessageInitShape<typeof api.OpenRequestSchema> & { limits: api.Limits }): Promise<this> {
    this.send({ case: "open", value });
    const opened = (await this.receive()).response.value as api.SessionOpened;
    this.#mostBytes = Number(opened.messageBytes);
    for (const [name, asked] of Object.entries(value.limits)) {
      const granted = opened.limits?.[name as keyof api.Limits] ?? asked;
      if (granted < asked) warn(`the host lowered the limit ${name} from ${asked} to ${granted}`);
    }
    for (const name of opened.unavailableMcpServers) {
      warn(`the MCP server ${name} cannot be reached, so its tools are missing`);
    }
    return this;
  }

  /** `text` is the request's long text, if it has one. */
  send(request: Request, requestId = "", text = ""): void {
    const bytes = Buffer.byteLength(text);
    // The host would end the whole stream over it.
    if (bytes + ENVELOPE_BYTES > this.#mostBytes) {
      const message = `the message has ${bytes} bytes, and the host's limit is ${this.#mostBytes}`;
      throw new LimitExceeded(message, "OUT_OF_RANGE", "LIMIT_EXCEEDED", { limit: "message_bytes" });
    }
    if (this.isOpen) this.#requests.write({ requestId, request });
  }

  /** Throws the refusal of a request that has no id. */
  async receive(): Promise<api.SessionResponse> {
    const next = await this.#next;
    if (next instanceof Error) throw next;
    if (next.response.case === "refused" && !next.requestId) {
      this.close();
      throw refusal(next.response.value);
    }
    this.#next = this.#read();
    return next;
  }

  async #read(): Promise<api.SessionResponse | Error> {
    const next = await this.#responses.next().catch(typed);
    if (!(next instanceof Error) && !next.done) return next.value;
    this.close();
    return next instanceof Error ? next : new ConnectionLost("the host ended the session", "UNAVAILABLE");
  }

  close(): void {
    this.isOpen = false;
    this.#closing.abort();
    this.#requests.end();
  }
}
