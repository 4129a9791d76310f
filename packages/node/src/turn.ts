// A turn in progress, as the caller sees it.

import type { Message } from "@bufbuild/protobuf";

import { CellhostError, TurnError } from "./errors.js";
import * as api from "./generated/cellhost/v1/agent_service_pb.js";
import { parse } from "./json.js";
import { plain, type Plain } from "./plain.js";
import { validate } from "./tools.js";
import type { Answers, Decision } from "./turn-answers.js";
import type { TurnStream } from "./turn-stream.js";

type Known = Exclude<api.RunTurnResponse["event"], { case: undefined }>;
type Typed<Event> = Event extends Known ? { type: Event["case"]; sequence: number } & Plain<Event["value"]> : never;

/** `type` is the event's name in RunTurnResponse, such as "textDelta", "toolCall", "script" or "result". */
export type TurnEvent = Typed<Known>;

export interface Image {
  data: Uint8Array;
  mediaType: string;
}

export interface TurnResult<Output> {
  turnId: string;
  text: string;
  /** The value that the `output` schema gives, or the text if there was no schema. */
  output: Output;
  model: string;
  usage?: Plain<api.TokenUsage>;
}

/** @internal */
export interface Following {
  stream: TurnStream;
  answers: Answers;
  output: unknown;
  /** Whether to interrupt the turn when the caller stops following it. */
  isOurs: boolean;
  signal?: AbortSignal;
}

/** Iterate over it for the events, or call `result`. Your tools are run as their events are read. */
export class Turn<Output = string> {
  readonly #following: Following;
  readonly #abort = () => void this.close();
  #first?: TurnEvent;
  #ending?: Plain<api.TurnResult>;

  /** @internal */
  constructor(following: Following) {
    this.#following = following;
  }

  /**
   * Waits for `started` if the id is not known, so that a refusal is thrown at once.
   * @internal
   */
  async begin(): Promise<this> {
    const { signal } = this.#following;
    signal?.throwIfAborted();
    if (!this.id) this.#first = await this.#next();
    signal?.addEventListener("abort", this.#abort);
    if (signal?.aborted) await this.close();
    return this;
  }

  get id(): string {
    return this.#following.stream.turnId;
  }

  /** Leaving the loop early does not stop the turn. Call `close` for that. */
  async *[Symbol.asyncIterator](): AsyncGenerator<TurnEvent, void> {
    while (this.#first ?? !this.#ending) {
      const event = this.#first ?? (await this.#next());
      this.#first = undefined;
      if (event) yield event;
    }
  }

  async #next(): Promise<TurnEvent | undefined> {
    try {
      return await this.#take(await this.#following.stream.next());
    } catch (error) {
      await this.close();
      this.#following.signal?.throwIfAborted();
      throw error;
    }
  }

  async #take({ event, sequence }: api.RunTurnResponse): Promise<TurnEvent | undefined> {
    const { answers } = this.#following;
    const schema = event.case && api.RunTurnResponseSchema.field[event.case].message;
    if (!schema) return undefined;
    const news = {
      ...plain(schema, event.value as Message),
      type: event.case,
      sequence: Number(sequence),
    } as TurnEvent;
    if (event.case === "toolCall") answers.takeCall(event.value);
    if (news.type === "started" && (news.steered || news.repeated)) this.#following.isOurs = false;
    if (news.type === "toolCallCancelled") answers.cancel(news.invocationId);
    if (news.type === "approvalRequest" && !news.closed) {
      const { approvalId: id, kind, tool, input, command, reason, undeclaredKeys } = news;
      answers.takeApproval({ id, kind, tool, input, command, reason, undeclaredKeys });
    }
    if (news.type === "result") {
      this.#ending = news;
      await this.close();
    }
    return news;
  }

  /** Waits for the end. Throws a TurnError if the turn failed or was interrupted. */
  async result(): Promise<TurnResult<Output>> {
    while (!this.#ending) await this.#next();
    const { status, error, text, output, model, usage } = this.#ending;
    if (error) throw new TurnError(error.message, error.kind, error.code, error.retryable, error.outcomeUnknown);
    if (status !== "completed") throw new TurnError("the turn was interrupted", "canceled");
    try {
      const schema = this.#following.output;
      const value = schema ? await validate(schema, output ?? parse(text), "output") : text;
      return { turnId: this.id, text, output: value as Output, model, usage };
    } catch (invalid) {
      throw new TurnError((invalid as Error).message, "invalid_output");
    }
  }

  /** Adds a message to the turn. Resolves to false if the turn ended before the model got it. */
  async steer(prompt: string, images: Image[] = []): Promise<boolean> {
    const { connection } = this.#following.stream;
    return (await connection.call(api.AgentService.method.steerTurn, { turnId: this.id, prompt, images })).delivered;
  }

  async interrupt(): Promise<void> {
    await this.#following.stream.connection.call(api.AgentService.method.interruptTurn, { turnId: this.id });
  }

  /** Answers an "approvalRequest" event, if you gave no `onApproval`. */
  resolve(approvalId: string, decision: Decision): Promise<void> {
    return this.#following.answers.resolve(approvalId, decision);
  }

  /** Stops following the turn. This interrupts it, unless it is detached or was started by another request. */
  async close(): Promise<void> {
    const { answers, stream, signal, isOurs } = this.#following;
    this.#following.isOurs = false;
    signal?.removeEventListener("abort", this.#abort);
    answers.close();
    stream.close();
    if (!isOurs || !this.id || this.#ending) return;
    await this.interrupt().catch((error: unknown) => {
      // The host is gone, and the caller has that error already.
      if (!(error instanceof CellhostError)) throw error;
    });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
