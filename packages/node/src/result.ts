import type { ScriptError } from "./errors.js";

/** A tool call that a script made. */
export interface Call {
  id: string;
  /** The tool's name, which is SERVER/TOOL for a tool of an MCP server. */
  name: string;
  input: unknown;
}

/** An image or a sound from a script. */
export interface Media {
  kind: "image" | "audio";
  /** A data: URL. */
  url: string;
  mediaType: string;
  data: Uint8Array;
}

/** A script that waits for approvals. */
export interface Paused {
  /** The script's whole state, which any process can resume. Keep it where the script's user cannot change it. */
  token: string;
  calls: Call[];
}

export class Result {
  /** What the script has printed, including what it printed before a pause. */
  text = "";
  error?: ScriptError;
  images: Media[] = [];
  audio: Media[] = [];
  /** The calls that the script made or went on with during this `run` or `resume`. */
  calls: Call[] = [];
  paused?: Paused;

  /** What a model should read: the text, and the error if there is one. */
  toString(): string {
    let remark =
      this.text || this.images.length || this.audio.length ? "" : "The script ended without printing anything.";
    if (this.paused) remark = "The script is waiting for an approval.";
    if (this.error) remark = `Script error:\n${this.error.message}`;
    return [this.text, remark].filter(Boolean).join("\n");
  }
}

export function callOf(call: { invocationId: string; namespace: string; name: string; inputJson?: string }): Call {
  const name = call.namespace ? `${call.namespace}/${call.name}` : call.name;
  return { id: call.invocationId, name, input: parseLeniently(call.inputJson) };
}

export function parseLeniently(text?: string): unknown {
  try {
    return text ? JSON.parse(text) : undefined;
  } catch {
    return text; // A model's arguments are not always JSON.
  }
}
