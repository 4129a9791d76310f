import { ScriptError } from "./errors.js";
import { CellErrorKind, type Content, type ScriptResult } from "./generated/cellhost/v1/cell_service_pb.js";
import { parse, withoutBigints } from "./json.js";

/** A tool call that a script made. */
export interface Call {
  id: string;
  /** The tool's name, which is SERVER/TOOL for a tool of an MCP server. */
  name: string;
  /** A whole number past `Number.MAX_SAFE_INTEGER` is a bigint. `JSON.stringify` of the call writes it as a string. */
  input: unknown;
  /** Set if the input has keys that the tool's schema lacks, and that the tool may therefore ignore: their places. */
  undeclaredKeys?: string[];
}

/** An image or a sound from a script. */
export interface Media {
  kind: "image" | "audio";
  /** A data: URL in base64. */
  url: string;
  mediaType: string;
  data: Uint8Array;
}

/** A script that waits for approvals. */
export interface Paused {
  /** Names the pause in the ledger. Whoever has it can answer the pause. */
  token: string;
  calls: Call[];
}

export class Result {
  /** What the script has printed, including what it printed before a pause. */
  text: string;
  error?: ScriptError;
  images: Media[];
  audio: Media[];
  calls: Call[];
  paused?: Paused;
  readonly #forModel: string;

  /** @internal */
  constructor({ outcome, text, calls, continuation }: ScriptResult) {
    const items = outcome?.content.map(itemOf) ?? [];
    const media = items.filter((item) => typeof item !== "string");
    this.text = items.filter((item) => typeof item === "string").join("\n");
    this.images = media.filter(({ kind }) => kind === "image");
    this.audio = media.filter(({ kind }) => kind === "audio");
    this.calls = calls.flatMap(({ call }) => (call ? callOf(call) : []));
    this.#forModel = text;
    if (continuation.length) {
      this.paused = { token: Buffer.from(continuation).toString(), calls: outcome?.pendingCalls.map(callOf) ?? [] };
    } else if (outcome?.error) {
      this.error = new ScriptError(
        outcome.error.message,
        CellErrorKind[outcome.error.kind]?.toLowerCase() ?? "unknown",
      );
    }
  }

  /** What a model should read: the text, and the error if there is one. */
  toString(): string {
    return this.#forModel;
  }
}

export function itemOf(content?: Content): string | Media {
  const item = content?.item;
  if (item?.case !== "image" && item?.case !== "audio") return item?.value ?? "";
  const { url } = item.value;
  const [mediaType = "", data = ""] = url.slice("data:".length).split(";base64,");
  return { kind: item.case, url, mediaType, data: Buffer.from(data, "base64") };
}

type WireCall = { invocationId: string; namespace: string; name: string; inputJson?: string; undeclaredKeys?: string[] };

export function callOf({ invocationId, namespace, name, inputJson, undeclaredKeys }: WireCall): Call {
  const call = {
    id: invocationId,
    name: namespace ? `${namespace}/${name}` : name,
    input: parseLeniently(inputJson),
    ...(undeclaredKeys?.length && { undeclaredKeys }),
  };
  return Object.defineProperty(call, "toJSON", { value: () => ({ ...call, input: withoutBigints(call.input) }) });
}

export function parseLeniently(text?: string): unknown {
  try {
    return text ? parse(text) : undefined;
  } catch {
    return text; // A model's arguments are not always JSON.
  }
}
