// Gives errors V8's `stack`: an own property that starts with the name and the message.

import { defineHidden } from "./define.js";

const { traceHook, reword, callee, locate } = import.meta.host;
const { defineProperty, getOwnPropertyDescriptor } = Reflect;
const { isError, captureStackTrace: nativeCapture } = Error;
const [BaseError, WebError] = [Error, DOMException];
const CELL_FILE = "exec_main.mjs";

/**
 * The message is that of the moment of capture, but the name is read when the trace is first shown.
 * @typedef {{ message: unknown, sites: CallSite[] } | { shown: unknown }} Trace
 */

/** @type {WeakMap<object, Trace>} */
const traces = new WeakMap();
const [traceOf, setTrace] = [traces.get.bind(traces), traces.set.bind(traces)];

/** @type {object | undefined} */
let capturing;
let preparing = false;

const accessor = {
  /** @this {object} */
  get() {
    const trace = traceOf(this);
    if (trace === undefined || "shown" in trace) return trace?.shown;
    const shown = show(this, trace.message, trace.sites);
    setTrace(this, { shown });
    return shown;
  },
  /**
   * @this {object}
   * @param {unknown} shown
   */
  set(shown) {
    if (traceOf(this)) setTrace(this, { shown });
    else defineProperty(this, "stack", { value: shown, writable: true, enumerable: true, configurable: true });
  },
  enumerable: false,
  configurable: true,
};

/**
 * @param {{ name?: unknown }} error
 * @param {unknown} message
 * @param {CallSite[]} allSites
 */
function show(error, message, allSites) {
  const sites = allSites.filter((site) => !site.getFileName()?.startsWith("cellhost:"));
  if (typeof BaseError.prepareStackTrace === "function" && !preparing) {
    preparing = true;
    try {
      return BaseError.prepareStackTrace(error, sites);
    } finally {
      preparing = false;
    }
  }
  const [name, text] = [`${error.name ?? "Error"}`, `${message ?? ""}`];
  let trace = name && text ? `${name}: ${text}` : name || text;
  for (const site of sites) trace += frame(site);
  return trace;
}

/** @param {CallSite} site */
function frame(site) {
  const [file, line, column] = [site.getFileName(), site.getLineNumber(), site.getColumnNumber()];
  const position = file === CELL_FILE ? locate(line, column) : `${line}:${column}`;
  if (position === undefined) return "";
  const [place, name] = [site.isNative() ? "<anonymous>" : `${file}:${position}`, site.getFunctionName()];
  return `\n    at ${name ? `${site.isConstructor() ? "new " : ""}${name} (${place})` : place}`;
}

/**
 * Called for each new error, and for other thrown values, which are left alone.
 * @param {unknown} thrown
 * @param {CallSite[]} sites
 */
export function recordTrace(thrown, sites) {
  const target = /** @type {{ message?: unknown }} */ (capturing ?? thrown);
  // The engine gives a DOMException what is returned here.
  if (!capturing && target instanceof WebError) return show(target, target.message, sites);
  if (!capturing && (!isError(target) || traceOf(target))) return "";
  // The frames of an error's own constructors are not part of its story.
  let first = 0;
  while (!capturing && isConstructorOf(target, sites[first])) first++;
  const message = capturing ? target.message : rewordMessage(target, sites[first]);
  setTrace(target, { message, sites: first ? sites.slice(first) : sites });
  defineProperty(target, "stack", accessor);
  return "";
}

/**
 * @param {object} error
 * @param {CallSite | undefined} site
 */
function isConstructorOf(error, site) {
  const constructor = site?.isConstructor() && site.getFunction();
  return typeof constructor === "function" && error instanceof constructor;
}

/**
 * @param {{ message?: unknown }} error
 * @param {CallSite | undefined} site
 */
function rewordMessage(error, site) {
  const message = getOwnPropertyDescriptor(error, "message")?.value;
  if (typeof message !== "string") return error.message;
  if (!engineErrors.has(Reflect.getPrototypeOf(error))) return message;
  const reworded = message === "not a function" || message === "not a constructor" ? missingFunction(site, message) : reword(message);
  return reworded === undefined ? message : (error.message = reworded);
}

/**
 * @param {CallSite | undefined} site
 * @param {string} message
 */
function missingFunction(site, message) {
  const isInCell = site?.getFileName() === CELL_FILE && site.getLineNumber() > 0 && site.getColumnNumber() > 0;
  const name = (isInCell && callee(site.getLineNumber(), site.getColumnNumber())) || "(intermediate value)";
  if (name.startsWith("new ")) return `${name.slice("new ".length)} is not a constructor`;
  return message === "not a function" ? `${name} is not a function` : message;
}

/** @type {Set<object | null>} */
const engineErrors = new Set([TypeError, ReferenceError, RangeError, URIError].map((type) => type.prototype));

/**
 * @param {object} target
 * @param {unknown} [above] The function whose frame, and all that it called, is left out.
 */
function captureStackTrace(target, above) {
  if (Object(target) !== target) throw new TypeError(`Invalid argument ${String(target)}`);
  capturing = target;
  try {
    nativeCapture({}, typeof above === "function" ? above : captureStackTrace);
  } finally {
    capturing = undefined;
  }
}

/** An error whose trace is that of this moment, and whose message comes later. */
export const blankError = () => new BaseError();

/**
 * @param {Error} error
 * @param {string} message
 */
export function withMessage(error, message) {
  defineHidden(error, { message });
  setTrace(error, { sites: [], ...traceOf(error), message });
  return error;
}

/**
 * An error that a native function threw gets its trace only when it passes through a script.
 * @param {unknown} thrown
 */
export function traced(thrown) {
  try {
    throw thrown;
  } catch {
    return thrown;
  }
}

BaseError.prepareStackTrace = traceHook;
// The engine keeps that hook. Scripts get a property of their own, which `show` consults.
delete BaseError.prepareStackTrace;
Reflect.deleteProperty(BaseError.prototype, "stack");
defineHidden(BaseError, { captureStackTrace });
