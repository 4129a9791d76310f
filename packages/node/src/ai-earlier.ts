// Reads the paused scripts that an earlier release left in the app's `pauses`.

import { createHash } from "node:crypto";

import type { ModelMessage } from "ai";

import type { Call } from "./result.js";

/** Strings by the id of a tool call. A Map fits, and so does a client of Redis. */
export interface Pauses {
  get(key: string): string | null | undefined | PromiseLike<string | null | undefined>;
  delete(key: string): unknown;
}

export interface EarlierPause {
  /** The source of the call that asked about it, if one has. */
  source: string | null;
  /** It is missing if the script has not begun, because `exec` itself needed the approval. */
  script?: { token: string; store: Record<string, string> };
  calls: Call[];
  /** If the pause replaced another with the same id, the only conversation that may answer it. */
  owner?: string;
}

export const digest = (text: string) => createHash("sha256").update(text).digest("hex");

export async function findEarlier(pauses: Pauses | undefined, id: string, messages: ModelMessage[]) {
  const pause = JSON.parse((await pauses?.get(id)) ?? "null") as EarlierPause | null;
  const parts = messages.flatMap(({ content }) => (typeof content === "string" ? [] : [...content]));
  const calls = parts.filter((part) => part.type === "tool-call");
  const input = calls.findLast(({ toolCallId }) => toolCallId === id)?.input as { source?: string } | undefined;
  if (!pause || !input || "conversation" in input || (pause.source ?? input.source) !== input.source) return undefined;
  const first = messages.find(({ role }) => role === "user")?.content ?? "";
  const opening = typeof first === "string" ? first : first.map((part) => ("text" in part ? part.text : "")).join("");
  return !pause.owner || pause.owner === `${digest(opening)}/${calls[0]?.toolCallId}` ? pause : undefined;
}
