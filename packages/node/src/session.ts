// One `Session` stream, which hands its responses to the cells.

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { ClientDuplexStream } from "@grpc/grpc-js";

import { encoder, refusal, typed, type Connection } from "./connection.js";
import { ConnectionLost, LimitExceeded, warn, type HostError } from "./errors.js";
import * as api from "./generated/cellhost/v1/cell_service_pb.js";

export type Request = NonNullable<MessageInitShape<typeof api.SessionRequestSchema>["request"]>;
export type Response = api.SessionResponse["response"];

export interface Listener {
  /** `about` is what the cell gave with the request that this answers. */
  handle(response: Response, about: string): void;
  fail(error: HostError): void;
}

const encode = encoder(api.CellService.method.session);

export class Session {
  opened!: api.SessionOpened;
  readonly #stream: ClientDuplexStream<Buffer, api.SessionResponse>;
  readonly #listeners = new Map<string, Listener>();
  #joined = 0;
  #ending?: HostError;
  #isRetired = false;

  static async open(connection: Connection, value: MessageInitShape<typeof api.OpenRequestSchema>): Promise<Session> {
    const request = encode({ requestId: "open", request: { case: "open", value } });
    const session = new Session(await connection.converse(api.CellService.method.session));
    try {
      session.opened = await new Promise((resolve, fail) => {
        const handle = (reply: Response) => {
          if (reply.case === "opened") resolve(reply.value);
          if (reply.case === "refused") fail(refusal(reply.value));
        };
        session.#listeners.set("open", { handle, fail });
        session.#stream.write(request);
      });
    } catch (error) {
      session.retire();
      throw error;
    } finally {
      session.leave("open");
    }
    return session;
  }

  private constructor(stream: ClientDuplexStream<Buffer, api.SessionResponse>) {
    this.#stream = stream;
    stream.on("data", (response: api.SessionResponse) => this.#route(response));
    stream.on("error", (error) => this.#end(typed(error)));
    stream.on("end", () => this.#end(new ConnectionLost("the host ended the session", "UNAVAILABLE")));
  }

  get isUsable(): boolean {
    return !this.#ending && !this.#isRetired;
  }

  /** Returns a new execution id, whose responses go to the listener. */
  join(listener: Listener): string {
    if (this.#ending) throw this.#ending;
    const execution = String(++this.#joined);
    this.#listeners.set(execution, listener);
    return execution;
  }

  leave(execution: string): void {
    this.#listeners.delete(execution);
    if (this.#isRetired) this.retire();
  }

  /** Closes the session once its cells have ended. */
  retire(): void {
    this.#isRetired = true;
    if (this.#listeners.size === 0) this.#stream.cancel();
  }

  send(execution: string, about: string, request: Request): void {
    const bytes = encode({ requestId: `${execution}/${about}`, request });
    // The host would end the whole stream over it.
    if (bytes.length > this.opened.messageBytes) {
      const message = `the message has ${bytes.length} bytes, and the host's limit is ${this.opened.messageBytes}`;
      throw new LimitExceeded(message, "OUT_OF_RANGE", "LIMIT_EXCEEDED", { limit: "message_bytes" });
    }
    if (!this.#ending) this.#stream.write(bytes);
  }

  #route({ requestId, response }: api.SessionResponse): void {
    const [requester = "", about = ""] = requestId.split("/");
    const isEvent = response.case === "toolCall" || response.case === "toolCallCancelled";
    if (response.case === "refused" && response.value.reason === "SHUTTING_DOWN") this.#isRetired = true;
    if (response.case === "refused" && !requestId) warn(`the host refused a request: ${response.value.message}`);
    this.#listeners.get(isEvent ? response.value.executionId : requester)?.handle(response, about);
  }

  #end(error: HostError): void {
    this.#ending ??= error;
    for (const listener of this.#listeners.values()) listener.fail(this.#ending);
  }
}
