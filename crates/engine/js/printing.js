// How cellhost's own rules turn values into JSON, where plain JSON would say `{}` or flood the model.

import { rules } from "./define.js";

const { stringify } = JSON;
const { isError } = Error;

const MISSING_AWAIT = "[Promise: an await is missing]";
/** Base64 that is shorter than this costs the model little. */
const SHORT_DATA = 200;
const SHOWN_CAUSES = 5;

/** @type {(value: unknown) => value is Error} */
const isAnyError = (value) => isError(value) || value instanceof DOMException;

/**
 * An error's own properties, besides its name and message.
 * @param {Error} error
 */
function fieldsOf(error) {
  const hidden = ["cause", "errors"].filter((key) => Object.hasOwn(error, key));
  const keys = [...Object.keys(error), ...hidden].filter((key) => key !== "name" && key !== "message");
  return Object.fromEntries(keys.map((key) => [key, Reflect.get(error, key)]));
}

/** @param {Error} error */
export const errorAsObject = (error) => ({ name: error.name, message: error.message, ...fieldsOf(error) });

/**
 * A copy of an MCP block without its base64, or the value itself if it is no such block.
 * @param {any} value
 */
export function withoutMedia(value) {
  const key = value.type === "image" || value.type === "audio" ? "data" : typeof value.uri === "string" ? "blob" : undefined;
  if (key === undefined || typeof value[key] !== "string" || value[key].length < SHORT_DATA) return value;
  const advice = key === "data" ? `; show it with ${value.type}(block)` : "";
  return { ...value, [key]: `[${value[key].length} characters of base64${advice}]` };
}

/**
 * Replaces each object at most once, so that `stringify` still notices a circle.
 * @param {(value: object) => unknown} convert
 * @returns {(key: string, value: unknown) => unknown}
 */
function replacer(convert) {
  /** @type {Map<object, unknown>} */
  const converted = new Map();
  return (_, value) => {
    if (typeof value === "bigint" && !rules.catchSlips) return `${value}`;
    if (typeof value !== "object" || value === null) return value;
    const replacement = converted.get(value) ?? convert(value);
    if (replacement !== value) converted.set(value, replacement);
    return replacement;
  };
}

/** @param {object} value */
function shown(value) {
  if (value instanceof Promise) return MISSING_AWAIT;
  if (isAnyError(value)) return errorAsObject(value);
  if (value instanceof Set) return [...value];
  if (value instanceof Map) return [...value.keys()].every((key) => typeof key !== "object") ? Object.fromEntries(value) : [...value];
  if (value instanceof RegExp) return `${value}`;
  if (value instanceof Iterator) return "[Iterator: spread it into an array]";
  return withoutMedia(value);
}

/**
 * What `text()` prints for an object.
 * @param {unknown} value
 */
export function printable(value) {
  if (value instanceof Promise) return MISSING_AWAIT;
  if (typeof value === "function") return `[Function ${value.name || "(anonymous)"}: it was not called]`;
  if (!isAnyError(value)) return stringify(value, replacer(shown)) ?? String(value);
  const fields = stringify(fieldsOf(value), replacer(shown));
  return `${value.name}: ${value.message}${fields === "{}" ? "" : ` ${fields}`}`;
}

/**
 * What an uncaught value has to say besides its stack trace.
 * @param {object} thrown
 */
export function thrownDetails(thrown) {
  if (!isAnyError(thrown)) return "stack" in thrown ? "" : printable(thrown);
  const { cause, errors } = fieldsOf(thrown);
  const causes = [...(Array.isArray(errors) ? errors.slice(0, SHOWN_CAUSES) : []), ...(cause === undefined ? [] : [cause])];
  return causes.map((one) => `Caused by: ${printable(one)}`).join("\n");
}

/**
 * The JSON of a tool's input or a stored value. It throws rather than lose a part.
 * @param {unknown} value
 * @param {boolean} refusesAllOpaque The rules of some stored pauses let other built-in objects become `{}`.
 */
export function faithfulJson(value, refusesAllOpaque) {
  /** @param {object} part */
  const checked = (part) => {
    if (rules.catchSlips && ArrayBuffer.isView(part)) throw new TypeError("JSON cannot hold bytes: convert them with bytes.toBase64() or [...bytes]");
    return faithful(part, refusesAllOpaque);
  };
  return stringify(value, replacer(checked));
}

/**
 * What JSON should write for an object.
 * @param {object} part
 * @param {boolean} refusesAllOpaque
 */
export function faithful(part, refusesAllOpaque) {
  if (part instanceof Promise) throw new TypeError("The value holds a Promise: an await is missing");
  if (part instanceof Map) throw new TypeError("JSON cannot hold a Map: convert it with Object.fromEntries(map)");
  if (part instanceof Set) throw new TypeError("JSON cannot hold a Set: convert it with [...set]");
  if (isAnyError(part)) return errorAsObject(part);
  if (refusesAllOpaque) refuseIfOpaque(part);
  return part;
}

/**
 * Throws for a built-in object whose contents JSON cannot see.
 * @param {object} part
 */
function refuseIfOpaque(part) {
  const kind = Object.prototype.toString.call(part).slice("[object ".length, -1);
  const isPlain = ["Object", "Array", "Arguments", "Boolean", "Number", "String"].includes(kind);
  if (isPlain || ArrayBuffer.isView(part) && kind !== "DataView" || Object.keys(part).length > 0) return;
  const advice = Symbol.iterator in part ? "spread it into an array" : "convert it to a string or a plain object";
  throw new TypeError(`JSON cannot hold this ${kind}: ${advice}`);
}
