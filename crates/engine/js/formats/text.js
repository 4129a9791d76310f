// The text that a parser is given.

import { load } from "../define.js";

/**
 * To make a string of an object, as browsers do, would parse "[object Object]" without a word.
 * @type {(input: unknown, parser: string) => string}
 */
export function textOf(input, parser) {
  if (typeof input === "string") return input;
  if (input instanceof Uint8Array) return load("web/encoding.js").decodeUtf8(input);
  throw new TypeError(`${parser} expects a string, and got ${input instanceof Promise ? "a Promise: an await is missing" : input === null ? "null" : typeof input}`);
}
