// The JSON of a call's input that may hold bytes, or numbers that JSON cannot hold.

import { faithful } from "./printing.js";

const { bytesFormat } = import.meta.host;
const { stringify } = JSON;

/** A call with more long Numbers than this has only the first ones checked against its schema. */
const MOST_LONG = 1000;

/** @typedef {{ path: (string | number)[], kind: "lost" | "bytes" | "long", shown: string }} Oddity */

/** @param {object} part */
function asBytes(part) {
  if (part instanceof Uint8Array || part instanceof DataView) return new Uint8Array(part.buffer, part.byteOffset, part.byteLength);
  return part instanceof ArrayBuffer ? new Uint8Array(part) : undefined;
}

/** @type {(tool: number, input: unknown) => { json: string | undefined, oddities: string }} */
export function exactInput(tool, input) {
  /** @type {Oddity[]} */
  const oddities = [];
  /** @type {Oddity["path"]} */
  const path = [];
  /** @type {Set<object>} */
  const ancestors = new Set();
  let isRefused = false;

  /** @type {(kind: Oddity["kind"], shown: string) => null} */
  function note(kind, shown) {
    if (kind === "long" ? oddities.length < MOST_LONG : !isRefused) oddities.push({ path: [...path], kind, shown });
    isRefused ||= kind !== "long";
    return null;
  }

  /** @param {object} part */
  function encode(part) {
    const bytes = asBytes(part);
    const format = bytes && bytesFormat(tool, stringify(path));
    if (!format) return note("bytes", `a ${part.constructor.name}`);
    return format === "base64" ? bytes.toBase64() : bytes.toBase64({ alphabet: "base64url" });
  }

  /** @type {(key: string | number, value: unknown) => unknown} */
  function member(key, value) {
    path.push(key);
    const copy = plain(value, `${key}`);
    path.pop();
    return copy;
  }

  /**
   * A copy with nothing in it that JSON would change.
   * @type {(value: any, key: string | undefined) => unknown}
   * `key` is undefined for what a `toJSON` has returned.
   */
  function plain(value, key) {
    if (typeof value === "number") {
      if (!Number.isFinite(value)) return note("lost", `${value}`);
      if (Math.abs(value) > Number.MAX_SAFE_INTEGER) note("long", `${value}`);
    }
    if (typeof value !== "object" || value === null) return value;
    if (ArrayBuffer.isView(value) || value instanceof ArrayBuffer) return encode(value);
    if (value instanceof Date && Number.isNaN(value.getTime())) return note("lost", "an invalid Date");
    if (key !== undefined && typeof value.toJSON === "function") return plain(value.toJSON(key), undefined);
    if ([Number, String, Boolean, BigInt].some((box) => value instanceof box)) return plain(value.valueOf(), undefined);
    if (Reflect.get(JSON, "isRawJSON")?.(value)) return value;
    if (ancestors.has(value)) throw new TypeError("Converting circular structure to JSON");

    ancestors.add(value);
    const part = faithful(value, true);
    const copy = Array.isArray(part)
      ? Array.from(part, (item, index) => member(index, item))
      : Object.fromEntries(Object.entries(part).flatMap(([name, item]) => (typeof item === "function" ? [] : [[name, member(name, item)]])));
    ancestors.delete(value);
    return copy;
  }

  return { json: stringify(plain(input, "")), oddities: stringify(oddities) };
}
