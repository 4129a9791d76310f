// The properties of the Error with which a failed tool call rejects.

import { defineHidden } from "./define.js";
import { errorAsObject } from "./printing.js";
import { withGet } from "./responses.js";

const { defineProperty } = Reflect;

/**
 * The fields of the error for an MCP result with `isError`, or nothing for a result that succeeded.
 * @param {any} result
 */
export function mcpFailure(result) {
  if (result?.isError !== true) return undefined;
  /** @type {any[]} */
  const blocks = Array.isArray(result.content) ? result.content : [];
  const texts = blocks.flatMap((block) => (typeof block?.text === "string" ? [block.text] : []));
  const data = result.structuredContent;
  const message = texts.join("\n") || JSON.stringify(data) || "the tool reported an error";
  return { message, code: data?.code ?? data?.error?.code, data, result };
}

/**
 * @param {Error} error
 * @param {string | undefined} tool The script's name for the tool. Only cellhost's own rules give it.
 * @param {string | undefined} delivery Whether the call reached its tool. A tool's own field cannot replace it.
 * @param {Record<string, unknown> | undefined} fields
 */
export function describeFailure(error, tool, delivery, fields) {
  const all = { ...(tool && { name: "ToolError" }), ...fields, ...(tool && { tool }) };
  // Otherwise the JSON of a `Promise.allSettled` would have every field but the message.
  if (tool) defineHidden(error, { toJSON: () => errorAsObject(error) });
  for (const [key, value] of Object.entries(all)) {
    if (key === "message" || key === "stack" || value === undefined) continue;
    // A whole result repeats the message and may be large, so printing the error leaves it out.
    defineProperty(error, key, { value, writable: true, configurable: true, enumerable: key !== "name" && key !== "result" });
  }
  // An API's headers are long, so printing the error leaves them out too.
  if (typeof fields?.status === "number" && typeof fields.headers === "object" && fields.headers) {
    defineProperty(error, "headers", { value: withGet({ ...fields.headers }), enumerable: false });
  }
  if (delivery) setDelivery(error, delivery);
}

/**
 * A signal rejects all its calls with one object, which therefore says "unknown" if any of them was sent.
 * @type {(reason: {delivery?: unknown}, delivery: string) => void}
 */
export function describeAbort(reason, delivery) {
  if (reason.delivery !== "unknown") setDelivery(reason, delivery);
}

/** @type {(error: object, delivery: string) => void} */
function setDelivery(error, delivery) {
  // A script's own reason for an abort may be frozen, so this must not throw.
  Reflect.defineProperty(error, "delivery", { value: delivery, writable: true, configurable: true, enumerable: false });
}
