// Holds a run's output within its budget. The host applies the budget to each outcome, and a run may have many.

import type { Content } from "./generated/cellhost/v1/cell_service_pb.js";
import type { Media } from "./result.js";

const CHARACTERS_PER_TOKEN = 4;
/** Room for the host's own notice, so that text that it has cut is not cut again. */
const NOTICE_CHARACTERS = 500;
const CUT = "\n[… output was cut here …]\n";

export class Output {
  text: string | null = null;
  media: Media[] = [];

  constructor(readonly maxTokens: number) {}

  add({ item }: Content): string | Media {
    if (item.case !== "image" && item.case !== "audio") return this.#addText(item.value ?? "");
    const media = mediaOf(item.case, item.value.url);
    if (!media) return this.#addText("[left out: a data: URL that is malformed]");
    const tokens = [...this.media, media].reduce((sum, { url }) => sum + 500 + url.length / 512, 0);
    if (this.media.length && tokens > this.maxTokens)
      this.#addText(`[left out: ${media.kind} beyond the output budget]`);
    else this.media.push(media);
    return media;
  }

  #addText(line: string): string {
    const text = this.text === null ? line : `${this.text}\n${line}`;
    const half = (this.maxTokens * CHARACTERS_PER_TOKEN + NOTICE_CHARACTERS) / 2;
    // The round trip through bytes replaces the half of a surrogate pair that a cut may leave.
    this.text = text.length <= 2 * half ? text : Buffer.from(text.slice(0, half) + CUT + text.slice(-half)).toString();
    return line;
  }
}

export function mediaOf(kind: Media["kind"], url: string): Media | undefined {
  const [header, mediaType] = /^data:([^;,]+)[^,]*,/i.exec(url) ?? [];
  if (!header || !mediaType) return undefined;
  const body = url.slice(header.length);
  const isBase64 = header.endsWith(";base64,");
  if (!body || (isBase64 && /[^A-Za-z0-9+/=]/.test(body))) return undefined;
  return { kind, url, mediaType, data: isBase64 ? Buffer.from(body, "base64") : unescapeBytes(body) };
}

function unescapeBytes(text: string): Buffer {
  const bytes = Buffer.from(text).toString("latin1");
  return Buffer.from(
    bytes.replace(/%([\da-f]{2})/gi, (_, hex: string) => String.fromCharCode(parseInt(hex, 16))),
    "latin1",
  );
}
