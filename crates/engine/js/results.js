// The JSON in the text of a tool's result: `result.data`, and what the script parses itself.

import { defineHidden } from "./define.js";

const { learnText } = import.meta.host;
const { parse } = JSON;
const { defineProperty } = Reflect;

/** How much of a text tells it from others of its length. */
const START = 40;
/** How many texts are remembered. */
const MOST_TEXTS = 1000;

/** @param {unknown} text @returns {text is string} */
const looksLikeJson = (text) => typeof text === "string" && /^[\s\uFEFF]*[[{]/.test(text.slice(0, START));

/** @param {any} result @returns {unknown[]} */
const textsOf = (result) => (Array.isArray(result.content) ? result.content : []).flatMap((/** @type {any} */ block) => (block?.type === "text" ? [block.text] : []));

/** @type {(tool: number, result: any) => unknown} */
function dataOf(tool, result) {
  if (Object.hasOwn(result, "structuredContent") && result.structuredContent !== null) return result.structuredContent;
  const [text, ...others] = textsOf(result);
  if (others.length > 0) return undefined;
  if (!looksLikeJson(text)) return text;
  let parsed;
  try {
    parsed = parse(text.trimStart());
  } catch (error) {
    if (error instanceof SyntaxError) return text;
    throw error;
  }
  learnText(tool, parsed);
  return parsed;
}

/**
 * The text is parsed when the script first reads the field.
 * @type {(tool: number, result: object, scriptParses: boolean) => void}
 */
export function defineData(tool, result, scriptParses) {
  if (scriptParses) for (const text of textsOf(result)) watchText(tool, text);
  if (Object.hasOwn(result, "data")) return;
  // A closure over `result` would make a cycle, and a result that the script has dropped would keep its memory.
  defineProperty(result, "data", {
    get() {
      return setData.call(this, dataOf(tool, this));
    },
    set: setData,
    enumerable: false,
    configurable: true,
  });
}

/** @type {(this: object, value: unknown) => unknown} */
function setData(value) {
  defineProperty(this, "data", { value, writable: true, enumerable: false, configurable: true });
  return value;
}

/**
 * For a result that is JSON text, or has some in a field such as `body`.
 * @type {(tool: number, result: unknown) => void}
 */
export function watchTexts(tool, result) {
  const isRecord = typeof result === "object" && result !== null && !Array.isArray(result);
  for (const text of isRecord ? Object.values(result) : [result]) watchText(tool, text);
}

/** @type {Map<number, { start: string, tool: number }> | undefined} By the text's length. */
let texts;

/** Call this before the script starts, since `JSON.parse(await …)` reads the function before it has the result. */
export function watchParsing() {
  defineHidden(JSON, { parse: parseWatched });
}

/** @type {(tool: number, text: unknown) => void} */
function watchText(tool, text) {
  if (!looksLikeJson(text)) return;
  if (!texts || texts.size === MOST_TEXTS) texts = new Map();
  // A slice would keep the whole text alive.
  texts.set(text.length, { start: [...text.slice(0, START)].join(""), tool });
}

/** @type {typeof JSON.parse} */
function parseWatched(text, reviver) {
  const parsed = parse(text, reviver);
  const known = reviver === undefined && typeof text === "string" && texts?.get(text.length);
  if (known && text.startsWith(known.start)) learnText(known.tool, parsed);
  return parsed;
}
