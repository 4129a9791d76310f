// What a script gets of an API's answer besides its body.

import { defineHidden } from "./define.js";

const { hasOwn } = Object;

/**
 * Models also read headers as `fetch` gives them.
 * @param {Record<string, unknown>} headers
 */
export function withGet(headers) {
  /** @param {unknown} name */
  const get = (name) => (hasOwn(headers, String(name).toLowerCase()) ? headers[String(name).toLowerCase()] : null);
  if (!hasOwn(headers, "get")) defineHidden(headers, { get });
  return headers;
}

/** @type {(status: number, headers: Record<string, unknown>, body: unknown, next: unknown) => object} */
export function responseOf(status, headers, body, next) {
  const response = { status, headers: withGet(headers), body, next };
  // A failure throws, but models test this as they would after `fetch`.
  defineHidden(response, { ok: true });
  return response;
}
