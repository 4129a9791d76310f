// Runs once, in the zygote. What it exports, Rust calls.

import { defineLazyGlobal, load, rules } from "./define.js";
import { tools } from "./tools.js";
import "./date.js";
import "./locale-methods.js";

export { describeAbort, describeFailure, mcpFailure } from "./failures.js";
export { faithfulJson, printable, thrownDetails } from "./printing.js";
export { trackMatches } from "./regexp.js";
export { defineTools, defineToolsOnDemand } from "./tools.js";
export { watchPlainResult, watchRaces } from "./watches.js";
export { blankError, recordTrace, traced, withMessage } from "./stack.js";

const { listTools, contentBlock, now, elapsed } = import.meta.host;

// These would let a script block, or make errors that nothing can catch.
for (const name of ["Atomics", "SharedArrayBuffer", "InternalError"]) {
  Reflect.deleteProperty(globalThis, name);
}

Object.assign(globalThis, {
  tools,
  /** @param {Iterable<unknown>} inputs */
  as_settled: (inputs) => load("settled.js").asSettled(inputs),
  /**
   * @param {Iterable<unknown>} inputs
   * @param {unknown} callback
   */
  stream_settled: (inputs, callback) => load("settled.js").streamSettled(inputs, callback),
});
defineLazyGlobal("ALL_TOOLS", listTools, true);

defineLazyGlobal("console", () => load("web/console.js").console);
defineLazyGlobal("URL", () => load("web/url.js").URL);
defineLazyGlobal("URLSearchParams", () => load("web/url.js").URLSearchParams);
defineLazyGlobal("TextEncoder", () => load("web/encoding.js").TextEncoder);
defineLazyGlobal("TextDecoder", () => load("web/encoding.js").TextDecoder);
defineLazyGlobal("Buffer", () => load("web/buffer.js").Buffer);
defineLazyGlobal("crypto", () => load("web/crypto.js").crypto);
defineLazyGlobal("structuredClone", () => load("web/clone.js").structuredClone);
defineLazyGlobal("performance", () => ({ now: elapsed, timeOrigin: now() - elapsed() }));

export function beginOwnRules() {
  rules.areOwn = true;
  defineLazyGlobal("AbortController", () => load("web/abort.js").AbortController);
  defineLazyGlobal("AbortSignal", () => load("web/abort.js").AbortSignal);
}

/** @param {Iterable<unknown>} blocks */
export function forEachBlock(blocks) {
  for (const block of blocks) contentBlock(block);
}

/** @type {WeakSet<object>} */
const mcpResults = new WeakSet();
const [addResult, hasResult] = [mcpResults.add.bind(mcpResults), mcpResults.has.bind(mcpResults)];

/** @param {object} result */
export function markMcpResult(result) {
  addResult(result);
}

/** @param {object} value */
export function isMcpResult(value) {
  return hasResult(value) && !("toJSON" in value);
}
