// One script from its start to its end or pause: its calls, its approvals and its output.

import { AsyncLocalStorage } from "node:async_hooks";

import { refusal } from "./connection.js";
import { ConnectionLost, HostError, NOT_CALLED, ScriptError } from "./errors.js";
import { CellErrorKind, CellState, YieldWhen } from "./generated/cellhost/v1/cell_service_pb.js";
import type { CellSuspended, Outcome, StoreExported, ToolCall } from "./generated/cellhost/v1/cell_service_pb.js";
import type { RunOptions } from "./options.js";
import { mediaOf, Output } from "./output.js";
import { callOf, Result, type Call } from "./result.js";
import type { Listener, Request, Response, Session } from "./session.js";
import { encodeToken, type Token } from "./token.js";
import { carryOut, notSent, rejection, type Answer, type Toolbox } from "./toolbox.js";

/** How long a script that has a call to approve gets to make further ones, if a timer keeps it from being PENDING. */
const SETTLE_MS = 25;
const MOST_KEPT_INPUT = 16 << 20;

export interface Resumption {
  token: Token;
  approve: Set<string>;
  reason: string;
}

/** What the caller asked for. */
export interface Order extends RunOptions {
  script: string | Resumption;
  toolbox: Toolbox;
  mayPause: boolean;
  maxOutputTokens: number;
}

export class Cell implements Listener {
  cellId = "";
  /** The session's store after the script, if the script may have changed it. */
  store?: Record<string, string>;
  readonly #session: Session;
  readonly #order: Order;
  readonly #execution: string;
  readonly #deadline: number;
  readonly #output: Output;
  /** Tools and callbacks run in the caller's context, so that its tracing sees them. */
  readonly #inCallersContext = AsyncLocalStorage.snapshot();
  readonly #calls = new Map<string, Call>();
  readonly #running = new Map<string, AbortController>();
  readonly #held = new Map<string, ToolCall>();
  readonly #approved = new Set<string>();
  #inputBytes = 0;
  /** Calls that came while the cell was being suspended. */
  #deferred?: ToolCall[];
  /** A cell has one request at a time whose reply it waits for. */
  #awaited?: { about: string; resolve(reply: unknown): void; reject(error: unknown): void };
  #lost?: HostError;
  /** The observation is the one that ends in a suspension, and no tool has started since it began. */
  #isSettling = false;
  #isStopping = false;
  #giveUp: (error: unknown) => void = () => {};

  constructor(session: Session, order: Order) {
    this.#session = session;
    this.#order = order;
    this.#execution = session.join(this);
    this.#deadline = performance.now() + Number(session.opened.limits?.wallTimeMs);
    this.#output = new Output(order.maxOutputTokens);
  }

  async run(): Promise<Result> {
    const { signal } = this.#order;
    const abort = () => this.#giveUp(signal?.reason);
    signal?.addEventListener("abort", abort);
    try {
      return await new Promise((resolve, reject) => {
        // The caller hears at once. The cell is followed to its end all the same, so that the host can close it.
        this.#giveUp = (error) => reject((this.#stop(), error));
        this.#follow()
          .finally(() => this.#leave())
          .then(resolve, reject);
      });
    } finally {
      signal?.removeEventListener("abort", abort);
    }
  }

  async #follow(): Promise<Result> {
    let outcome = await this.#ask<Outcome>("observe", this.#firstRequest());
    for (;;) {
      await this.#takeOutput(outcome);
      if (outcome.state === CellState.SUSPENDED) {
        // The token had been resumed before, and its script has paused again since.
        const waiting = outcome.pendingCalls.filter((call) => call.needsApproval || call.approved);
        return this.#paused(outcome.continuation, waiting);
      }
      if (outcome.state !== CellState.YIELDED && outcome.state !== CellState.PENDING) return this.#end(outcome);
      if (this.#isSettling && this.#waitsForApprovalAlone()) {
        const paused = await this.#suspend();
        if (paused) return paused;
      }
      if (this.#isStopping || performance.now() >= this.#deadline) {
        this.#stop();
        outcome = await this.#ask("terminate", { case: "terminate", value: this.#target() });
      } else {
        this.#isSettling = this.#waitsForApprovalAlone();
        outcome = await this.#ask("observe", { case: "wait", value: { ...this.#target(), ...this.#observation() } });
      }
    }
  }

  #firstRequest(): Request {
    const { script, mayPause, signal } = this.#order;
    signal?.throwIfAborted();
    const common = { executionId: this.#execution, ...this.#observation() };
    if (typeof script === "string")
      return { case: "execute", value: { source: script, suspendable: mayPause, ...common } };
    this.#output.text = script.token.text;
    this.#output.media = script.token.media.flatMap(({ kind, url }) => mediaOf(kind, url) ?? []);
    return { case: "resume", value: { continuation: script.token.continuation, ...common } };
  }

  #target() {
    return { cellId: this.cellId, maxOutputTokens: BigInt(this.#order.maxOutputTokens) };
  }

  #observation() {
    const remaining = Math.max(0, Math.ceil(this.#deadline - performance.now()));
    const usually = this.#order.onOutput ? YieldWhen.OUTPUT : YieldWhen.UNSPECIFIED;
    return {
      yieldTimeMs: BigInt(this.#isSettling ? SETTLE_MS : remaining),
      yieldWhen: this.#isSettling ? YieldWhen.PENDING : usually,
      maxOutputTokens: BigInt(this.#order.maxOutputTokens),
    };
  }

  #ask<Reply>(about: string, request: Request): Promise<Reply> {
    return new Promise((resolve, reject) => {
      if (this.#lost) throw this.#lost;
      this.#awaited = { about, resolve, reject };
      this.#session.send(this.#execution, about, request);
    });
  }

  handle(response: Response, about: string): void {
    if (response.case === "started") {
      this.cellId = response.value.cellId;
      this.#nudge();
    } else if (response.case === "toolCall") {
      this.#takeCall(response.value);
    } else if (response.case === "toolCallCancelled") {
      this.#dropCall(response.value.invocationId);
    } else if (about === this.#awaited?.about) {
      const { resolve, reject } = this.#awaited;
      this.#awaited = undefined;
      if (response.case === "refused") reject(refusal(response.value));
      else resolve(response.value);
    } else if (response.case === "refused" && this.#calls.has(about)) {
      this.#answer(rejection(about, `the host refused the answer to this call: ${response.value.message}`), "");
    }
  }

  fail(error: HostError): void {
    this.#lost = error;
    this.#awaited?.reject(error);
  }

  #takeCall(call: ToolCall): void {
    if (this.#isStopping) return;
    if (this.#deferred) return void this.#deferred.push(call);
    this.#record(call);
    const { script } = this.#order;
    const { invocationId } = call;
    if (this.#isStopping) return;
    const isNew = !this.#approved.has(invocationId);
    if (call.repeated && isNew && typeof script !== "string" && script.token.asked.includes(invocationId)) {
      if (!script.approve.has(invocationId)) {
        this.#answer(notSent(invocationId, call.needsApproval ? script.reason : `${NOT_CALLED}: ${script.reason}`));
      } else if (call.needsApproval) {
        this.#approved.add(invocationId);
        this.#answer({ invocationId, result: { case: "approve", value: {} } });
      } else if (!call.answeredByHost) {
        void this.#runTool(call, true);
      }
    } else if (call.needsApproval) {
      this.#held.set(invocationId, call);
      this.#nudge();
    } else if (!call.answeredByHost) {
      void this.#runTool(call, call.approved);
    }
  }

  #record(call: ToolCall): void {
    if (this.#calls.has(call.invocationId)) return;
    this.#inputBytes += call.inputJson?.length ?? 0;
    const record = callOf(this.#inputBytes <= MOST_KEPT_INPUT ? call : { ...call, inputJson: undefined });
    this.#calls.set(record.id, record);
    if (this.#order.onCall) void this.#tell(this.#order.onCall, record);
  }

  async #tell<T>(callback: (news: T) => unknown, news: T): Promise<void> {
    try {
      await this.#inCallersContext(callback, news);
    } catch (error) {
      this.#giveUp(error);
    }
  }

  async #runTool(call: ToolCall, approved: boolean): Promise<void> {
    const { invocationId, name } = call;
    const tool = this.#order.toolbox.byName.get(name);
    if (!tool) return this.#answer(notSent(invocationId, `the program that resumed the script has no tool ${name}`));
    const controller = new AbortController();
    this.#running.set(invocationId, controller);
    this.#isSettling = false;
    const answer = await this.#inCallersContext(carryOut, tool, call, {
      invocationId,
      signal: controller.signal,
      approved,
    });
    if (!this.#running.delete(invocationId)) return;
    if (answer !== "ask") {
      this.#answer(answer);
    } else {
      this.#held.set(invocationId, call);
      if (!call.approved) this.#answer({ invocationId, result: { case: "ask", value: {} } });
    }
    this.#nudge();
  }

  #answer(value: Answer, about = value.invocationId): void {
    try {
      this.#session.send(this.#execution, about, { case: "toolResult", value });
    } catch (error) {
      if (!about) return this.#giveUp(error);
      this.#answer(rejection(about, `the tool ran, but its result is too large: ${(error as Error).message}`), "");
    }
  }

  #dropCall(invocationId: string): void {
    const controller = this.#running.get(invocationId);
    this.#held.delete(invocationId);
    this.#running.delete(invocationId);
    controller?.abort();
    this.#nudge();
  }

  #waitsForApprovalAlone(): boolean {
    return this.#held.size > 0 && this.#running.size === 0;
  }

  /** Ends the present observation if the cell should be stopped or suspended. */
  #nudge(): void {
    const isDue = this.#isStopping || (this.#waitsForApprovalAlone() && !this.#isSettling);
    if (isDue && this.cellId && this.#awaited?.about === "observe") {
      this.#session.send(this.#execution, "", { case: "yieldNow", value: { cellId: this.cellId } });
    }
  }

  async #takeOutput(outcome?: Outcome): Promise<void> {
    for (const content of outcome?.content ?? []) {
      const item = this.#output.add(content);
      if (this.#order.onOutput && !this.#isStopping) await this.#tell(this.#order.onOutput, item);
    }
  }

  /** Returns nothing if the host refuses. The calls that needed the pause have then been rejected. */
  async #suspend(): Promise<Result | undefined> {
    const deferred: ToolCall[] = (this.#deferred = []);
    try {
      const { continuation, outcome } = await this.#ask<CellSuspended>("suspend", {
        case: "suspend",
        value: this.#target(),
      });
      await this.#takeOutput(outcome);
      return this.#paused(continuation, [...this.#held.values()]);
    } catch (error) {
      if (!(error instanceof HostError) || error instanceof ConnectionLost) throw error;
      const message = `the script could not pause for an approval: ${error.message}`;
      for (const id of this.#held.keys()) this.#answer(notSent(id, message));
      this.#held.clear();
      this.#deferred = undefined;
      for (const call of deferred) this.#takeCall(call);
      return undefined;
    }
  }

  #paused(continuation: Uint8Array, waiting: ToolCall[]): Result {
    const { text, media } = this.#output;
    const token = encodeToken({ continuation, asked: waiting.map((call) => call.invocationId), text, media });
    return this.#result({ paused: { token, calls: waiting.map(callOf) } });
  }

  async #end({ state, error }: Outcome): Promise<Result> {
    const { script } = this.#order;
    // The copy outlives the session. Most scripts store nothing, and are spared the round trip.
    if (typeof script !== "string" || script.includes("store")) {
      const exported = await this.#ask<StoreExported>("export", { case: "exportStore", value: {} }).catch(
        () => undefined,
      );
      this.store = exported?.store;
    }
    if (state === CellState.COMPLETED) return this.#result({});
    if (error)
      return this.#result({
        error: new ScriptError(error.message, CellErrorKind[error.kind]?.toLowerCase() ?? "unknown"),
      });
    // The host does not time a session's cells, so the limit is applied here.
    const message = `the script exceeded its wall time limit of ${this.#session.opened.limits?.wallTimeMs} ms`;
    return this.#result({ error: new ScriptError(message, "wall_time_limit") });
  }

  #result(ending: Pick<Result, "error" | "paused">): Result {
    const { text, media } = this.#output;
    const [images, audio] = ["image", "audio"].map((wanted) => media.filter(({ kind }) => kind === wanted));
    return Object.assign(new Result(), { text: text ?? "", images, audio, calls: [...this.#calls.values()] }, ending);
  }

  #stop(): void {
    this.#isStopping = true;
    this.#held.clear();
    const controllers = [...this.#running.values()];
    this.#running.clear();
    for (const controller of controllers) controller.abort();
    this.#nudge();
  }

  #leave(): void {
    this.#awaited = undefined;
    this.#stop();
    this.#session.leave(this.#execution);
  }
}
