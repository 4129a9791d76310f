// The global `tools`.

import { load, rules } from "./define.js";

const { call, toolIndex, toolNames } = import.meta.host;
const { assign, create, getOwnPropertyNames, setPrototypeOf } = Object;
const objectPrototype = Object.prototype;

/** @typedef {(input: unknown, options?: Options) => Promise<unknown>} ToolFunction */

/** @type {Record<string, ToolFunction>} */
export const tools = {};

/** @type {Record<number, ToolFunction>} */
const made = create(null);
let areDefined = false;

/** @param {number} index */
function functionOf(index) {
  if (made[index]) return made[index];
  made[index] = rules.areOwn ? (input, options) => callWithOptions(index, input, options) : (input) => call(index, input);
  return made[index];
}

/** @type {(tool: number, input: unknown, options?: Options) => Promise<unknown>} */
function callWithOptions(tool, input, options) {
  // Only a string is surely a mistake, since `list.map(tools.name)` passes an index here.
  if (typeof options === "string") throw new TypeError("A tool takes one input: pass its fields in an object");
  if (options?.timeout !== undefined) throw new TypeError("A tool has no timeout option: pass { signal: AbortSignal.timeout(ms) }");
  const signal = typeof options?.aborted === "boolean" ? options : options?.signal;
  const wantsResponse = options?.response === true;
  if (signal == null) return call(tool, input, wantsResponse);
  return load("web/abort.js").callWithSignal(tool, input, wantsResponse, signal);
}

export function defineTools() {
  if (areDefined) return;
  areDefined = true;
  // Without a prototype, a tool called `__proto__` is assigned like any other.
  setPrototypeOf(tools, null);
  for (let names = toolNames(), index = 0; index < names.length; index++) tools[names[index]] = functionOf(index);
  setPrototypeOf(tools, objectPrototype);
}

/** Reading one tool makes only that tool's function. Anything else that is done to `tools` makes them all first. */
const onDemand = create(null);
for (const trap of getOwnPropertyNames(Reflect)) {
  const forward = Reflect.get(Reflect, trap);
  /** @type {(target: object, key: unknown, value: unknown) => unknown} */
  onDemand[trap] = (target, key, value) => {
    const index = trap === "get" && !areDefined && typeof key === "string" ? toolIndex(key) : undefined;
    if (index !== undefined) return functionOf(index);
    if (trap !== "get") defineTools();
    return forward(target, key, value);
  };
}

export function defineToolsOnDemand() {
  assign(globalThis, { tools: new Proxy(tools, onDemand) });
}
