// Answers what a turn asks: it runs the caller's tools, and puts approvals to the caller's function.

import { warn } from "./errors.js";
import { AgentService } from "./generated/cellhost/v1/agent_service_pb.js";
import type { ToolCall } from "./generated/cellhost/v1/cell_service_pb.js";
import { callOf } from "./result.js";
import { carryOut, rejection, type Answer, type Toolbox } from "./toolbox.js";
import type { TurnStream } from "./turn-stream.js";

/** Something that the agent may do only with your consent. */
export interface Approval {
  id: string;
  /** "tool_call", "command" or "file_change". */
  kind: string;
  tool?: string;
  input?: unknown;
  command?: string;
  reason?: string;
  /** As in `Call`. */
  undeclaredKeys?: string[];
}

/** "always" also approves the like for the rest of the conversation. For your own tools it counts as true. */
export type Decision = boolean | "always";

export type OnApproval = (approval: Approval) => Decision | PromiseLike<Decision>;

export class Answers {
  readonly #open = new Map<string, AbortController>();

  constructor(
    private readonly stream: TurnStream,
    private readonly toolbox: Toolbox,
    private readonly onApproval?: OnApproval,
  ) {}

  takeCall(call: ToolCall): void {
    const { invocationId, name } = call;
    const tool = this.toolbox.find(name);
    // A call of a tool that is not here is left to whoever else follows the turn.
    if (!tool || call.closed || call.answeredByHost) return;
    this.#work(invocationId, async (signal) => {
      let answer = await carryOut(tool, call, { invocationId, signal, approved: false });
      if (
        answer.result.case === "ask" &&
        (await this.#ask({ id: invocationId, kind: "tool_call", tool: name, input: callOf(call).input }))
      ) {
        answer = await carryOut(tool, call, { invocationId, signal, approved: true });
      }
      const declined = this.onApproval
        ? "the call was not approved"
        : "the call needs an approval, and there is nobody to ask";
      if (!signal.aborted)
        await this.#complete(answer.result.case === "ask" ? rejection(invocationId, declined) : answer);
    });
  }

  takeApproval(approval: Approval): void {
    if (this.onApproval) this.#work(approval.id, async () => this.resolve(approval.id, await this.#ask(approval)));
  }

  resolve(approvalId: string, decision: Decision): Promise<void> {
    const restOfConversation = decision === "always";
    const request = {
      turnId: this.stream.turnId,
      approvalId,
      approve: decision === true || restOfConversation,
      restOfConversation,
    };
    return this.stream.send(AgentService.method.resolveApproval, request);
  }

  cancel(id: string): void {
    this.#open.get(id)?.abort();
  }

  close(): void {
    for (const controller of this.#open.values()) controller.abort();
  }

  #work(id: string, work: (signal: AbortSignal) => Promise<void>): void {
    const controller = new AbortController();
    this.#open.set(id, controller);
    void work(controller.signal)
      .catch(
        (error: unknown) =>
          controller.signal.aborted || warn(`an answer to the turn was not delivered: ${String(error)}`),
      )
      .finally(() => this.#open.delete(id));
  }

  async #ask(approval: Approval): Promise<Decision> {
    try {
      const decision = await this.onApproval?.(approval);
      return decision === "always" ? decision : decision === true;
    } catch (error) {
      warn(`onApproval failed, so the request is declined: ${String(error)}`);
      return false;
    }
  }

  async #complete(answer: Answer): Promise<void> {
    const send = (result: Answer) =>
      this.stream.send(AgentService.method.completeToolCall, { turnId: this.stream.turnId, result });
    await send(answer).catch((error: Error) =>
      send(rejection(answer.invocationId, `the tool ran, but its result could not be delivered: ${error.message}`)),
    );
  }
}
