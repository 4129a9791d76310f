// Follows one `run_script` request: it carries out the script's calls, and passes its output on.

import type { MessageInitShape } from "@bufbuild/protobuf";

import type { RunScriptRequestSchema, ScriptResult, ToolCall } from "./generated/cellhost/v1/cell_service_pb.js";
import type { RunOptions } from "./options.js";
import { callOf, itemOf } from "./result.js";
import type { Stream } from "./stream.js";
import { carryOut, notSent, rejection, type Answer, type Toolbox } from "./toolbox.js";

export const DECLINED = "the call was not approved";

export type ScriptRequest = Exclude<MessageInitShape<typeof RunScriptRequestSchema>, { $typeName: string }>;

/** What the caller asked for. */
export interface Order extends RunOptions {
  request: ScriptRequest;
  toolbox: Toolbox;
  /** JSON for the keys that the session lacks. */
  store?: Record<string, string>;
  /** In place of the client's limit. */
  wallTimeMs?: number;
}

export interface Decision {
  id: string;
  approved: boolean;
  reason?: string;
  restOfScript?: boolean;
}

/** The calls without a decision are declined. */
export function resuming(token: string, decisions: Decision[], declineOthers = DECLINED): ScriptRequest {
  const results = decisions.map(({ id, approved, reason, restOfScript = false }) =>
    approved
      ? { invocationId: id, result: { case: "approve", value: { restOfCell: restOfScript } } as const }
      : { ...notSent(id, reason || declineOthers), declineRestOfCell: restOfScript },
  );
  return { continuation: Buffer.from(token.trim()), results, declineOthers };
}

export class Script {
  hasBegun = false;
  readonly #running = new Map<string, AbortController>();
  readonly #announced = new Set<string>();
  #failure?: { error: unknown };

  constructor(
    private readonly stream: Stream,
    private readonly order: Order,
  ) {}

  async run(): Promise<ScriptResult> {
    const { signal } = this.order;
    const abort = () => this.#stop(signal?.reason);
    signal?.addEventListener("abort", abort);
    try {
      signal?.throwIfAborted();
      return await this.#follow();
    } catch (error) {
      this.#stop(error);
      throw this.#failure?.error;
    } finally {
      signal?.removeEventListener("abort", abort);
      for (const id of this.#running.keys()) this.#cancel(id);
    }
  }

  #stop(error: unknown): void {
    this.#failure ??= { error };
    this.stream.close();
  }

  async #follow(): Promise<ScriptResult> {
    const { request, onOutput } = this.order;
    this.stream.send({ case: "runScript", value: request }, "", request.source);
    for (let result; ;) {
      const { requestId, response } = await this.stream.receive();
      if (this.#failure) throw this.#failure.error;
      if (response.case === "toolCall") this.#takeCall(response.value).catch((error: unknown) => this.#stop(error));
      else if (response.case === "started") this.hasBegun = true;
      else if (response.case === "toolCallCancelled") this.#cancel(response.value.invocationId);
      // The stream is not read meanwhile, so a slow callback slows its script, and nothing piles up.
      else if (response.case === "output") await onOutput?.(itemOf(response.value.content));
      else if (response.case === "scriptResult") result = response.value;
      else if (response.case === "cellClosed" && result) return result;
      else if (response.case === "refused") {
        const value = rejection(requestId, `the host refused the answer to this call: ${response.value.message}`);
        this.stream.send({ case: "toolResult", value });
      }
    }
  }

  async #takeCall(call: ToolCall): Promise<void> {
    const { invocationId, name, approved } = call;
    const { onCall, toolbox } = this.order;
    if (onCall && !this.#announced.has(invocationId)) {
      this.#announced.add(invocationId);
      Promise.resolve(onCall(callOf(call))).catch((error: unknown) => this.#stop(error));
    }
    if (call.needsApproval || call.answeredByHost) return;
    const tool = toolbox.find(name);
    if (!tool) return this.#answer(notSent(invocationId, `the program that resumed the script has no tool ${name}`));
    const controller = new AbortController();
    this.#running.set(invocationId, controller);
    const answer = await carryOut(tool, call, { invocationId, signal: controller.signal, approved });
    if (this.#running.delete(invocationId)) this.#answer(answer);
  }

  #answer(value: Answer): void {
    const { invocationId, result, errorJson } = value;
    try {
      this.stream.send(
        { case: "toolResult", value },
        invocationId,
        result.case === "outputJson" ? result.value : errorJson,
      );
    } catch (error) {
      const message = `the tool ran, but its result is too large: ${(error as Error).message}`;
      this.stream.send({ case: "toolResult", value: rejection(invocationId, message) });
    }
  }

  #cancel(invocationId: string): void {
    const controller = this.#running.get(invocationId);
    this.#running.delete(invocationId);
    controller?.abort();
  }
}
