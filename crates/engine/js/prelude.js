// Runs once, in the zygote. What it exports, Rust calls.

import { defineHidden, defineLazyGlobal, load, rules } from "./define.js";
import { tools } from "./tools.js";
import "./date.js";
import "./locale-methods.js";

export { describeAbort, describeFailure, mcpFailure } from "./failures.js";
export { faithfulJson, printable, thrownDetails } from "./printing.js";
export { defineData, watchParsing, watchTexts } from "./results.js";
export { responseOf } from "./responses.js";
export { trackMatches } from "./regexp.js";
export { defineTools, defineToolsOnDemand } from "./tools.js";
export { watchPlainResult, watchRaces } from "./watches.js";
export { blankError, recordTrace, traced, withMessage } from "./stack.js";

const { listTools, contentBlock, now, elapsed, reuseFinishedCalls } = import.meta.host;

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

/** A BigInt may stand where a script expects a Number. Inheriting these costs a cell less than defining them. */
const numberMethods = {};
for (const name of /** @type {const} */ (["toFixed", "toPrecision", "toExponential"])) {
  const method = Number.prototype[name];
  defineHidden(numberMethods, {
    /** @param {number} [digits] */
    [name](digits) {
      return method.call(Number(this), digits);
    },
  });
}

/** @param {boolean} catchSlips */
export function beginOwnRules(catchSlips) {
  rules.areOwn = true;
  rules.catchSlips = catchSlips;
  if (catchSlips) Object.setPrototypeOf(BigInt.prototype, numberMethods);
  defineLazyGlobal("AbortController", () => load("web/abort.js").AbortController);
  defineLazyGlobal("AbortSignal", () => load("web/abort.js").AbortSignal);
}

export function defineOwnGlobals() {
  defineLazyGlobal("CSV", () => load("formats/csv.js").CSV);
  defineLazyGlobal("YAML", () => load("formats/yaml.js").YAML);
  defineLazyGlobal("DOMParser", () => load("formats/dom.js").DOMParser);
  defineLazyGlobal("Node", () => load("formats/dom.js").Node);
  defineLazyGlobal("require", () => load("require.js").require);
  defineHidden(globalThis, { reuseFinishedCalls });
}

/** @type {LazyModules["inputs.js"]["exactInput"]} */
export const exactInput = (tool, input) => load("inputs.js").exactInput(tool, input);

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
