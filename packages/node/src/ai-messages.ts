// What the adapter for `ai` reads from a conversation's messages.

import { createHash } from "node:crypto";

import type { ModelMessage } from "ai";

export interface ExecCall {
  messages: ModelMessage[];
  toolCallId: string;
}

function assistantParts(messages: ModelMessage[]) {
  return messages.flatMap(({ role, content }) => (role === "assistant" && typeof content !== "string" ? content : []));
}

export function toolParts(messages: ModelMessage[]) {
  return messages.flatMap((message) => (message.role === "tool" ? message.content : []));
}

/** The ids of the tool calls that `answers` approve, or that they deny. */
function decided(messages: ModelMessage[], answers: ModelMessage[], approved: boolean): string[] {
  const ids = new Set(
    toolParts(answers).flatMap((part) =>
      part.type === "tool-approval-response" && part.approved === approved ? part.approvalId : [],
    ),
  );
  return assistantParts(messages).flatMap((part) =>
    part.type === "tool-approval-request" && ids.has(part.approvalId) ? part.toolCallId : [],
  );
}

/** The SDK takes approvals only from the last message. */
export function isJustApproved({ messages, toolCallId }: ExecCall): boolean {
  return decided(messages, messages.slice(-1), true).includes(toolCallId);
}

export function deniedCalls(messages: ModelMessage[]): string[] {
  return decided(messages, messages, false);
}

export function hasCall({ messages, toolCallId }: ExecCall): boolean {
  return assistantParts(messages).some((part) => part.type === "tool-call" && part.toolCallId === toolCallId);
}

/** The SDK has no name for a conversation, so it is known by its first user message and its first tool call. */
export function conversationKey({ messages, toolCallId }: ExecCall): string {
  const firstCall = assistantParts(messages).find((part) => part.type === "tool-call")?.toolCallId ?? toolCallId;
  const content = messages.find(({ role }) => role === "user")?.content ?? "";
  const opening =
    typeof content === "string" ? content : content.map((part) => ("text" in part ? part.text : "")).join("");
  return `${createHash("sha256").update(opening).digest("hex")}/${firstCall}`;
}

export const callKey = (call: ExecCall) => `${conversationKey(call)}/${call.toolCallId}`;
