// A paused script as a string. The Python package reads and writes the same format.

import { InvalidRequest } from "./errors.js";
import type { Media } from "./result.js";

const FORMAT = "cellhost1";

export interface Token {
  continuation: Uint8Array;
  /** The ids of the calls that were shown for approval. */
  asked: string[];
  text: string | null;
  media: Pick<Media, "kind" | "url">[];
}

export function encodeToken({ continuation, asked, text, media }: Token): string {
  const notes = JSON.stringify({ asked, text, media: media.map(({ kind, url }) => ({ kind, url })) });
  return [FORMAT, Buffer.from(notes).toString("base64url"), Buffer.from(continuation).toString("base64url")].join(".");
}

export function decodeToken(token: string): Token {
  try {
    const [format, notes = "", continuation] = token.trim().split(".");
    const { asked, text, media } = JSON.parse(Buffer.from(notes, "base64url").toString()) as Token;
    if (format === FORMAT && continuation) {
      return { continuation: Buffer.from(continuation, "base64url"), asked: [...asked], text, media: [...media] };
    }
  } catch {
    // It is refused below.
  }
  const message = "this is not the token of a paused script, or it has been cut short";
  throw new InvalidRequest(message, "INVALID_ARGUMENT", "BAD_CONTINUATION");
}
