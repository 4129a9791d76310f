// `console`. Each call prints one item of text.

import { load } from "../define.js";

const { print, elapsed } = import.meta.host;

/**
 * @param {unknown} value
 * @param {Options} [options]
 */
function inspect(value, options) {
  // Most of what is logged is text and numbers, which need not wait for that module.
  return typeof value === "number" && value !== 0 ? `${value}` : load("web/inspect.js").inspect(value, options);
}

/** @type {(convert: (value: any) => number) => (value: unknown) => string} */
const numeric = (convert) => (value) => inspect(typeof value === "bigint" ? value : typeof value === "symbol" ? NaN : convert(value));

/** @param {any} value */
function hasOwnText(value) {
  const builtIn = [Object, Array, Date, RegExp, Error, Number, String, Boolean];
  return typeof value.toString === "function" && builtIn.every(({ prototype }) => value.toString !== prototype.toString);
}

/** @type {Record<string, (value: any) => string>} */
const SPECIFIERS = {
  s(value) {
    if (typeof value === "object" && value !== null) return hasOwnText(value) ? `${value}` : inspect(value, { depth: 0 });
    return typeof value === "number" || typeof value === "bigint" ? inspect(value) : String(value);
  },
  d: numeric(Number),
  i: numeric(parseInt),
  f: numeric(parseFloat),
  j(value) {
    try {
      return `${JSON.stringify(value)}`;
    } catch (error) {
      if (error instanceof TypeError && error.message.includes("circular")) return "[Circular]";
      throw error;
    }
  },
  o: (value) => inspect(value, { depth: 4 }),
  O: inspect,
  c: () => "",
};

/** @param {unknown[]} values */
function format(values) {
  let used = 1;
  const [first] = values;
  if (typeof first === "string" && values.length > 1 && first.includes("%")) {
    /** @param {string} specifier */
    const fill = (specifier) => (specifier === "%%" ? "%" : used < values.length ? SPECIFIERS[specifier[1]](values[used++]) : specifier);
    values = [first.replace(/%[sdifjoOc%]/g, fill), ...values.slice(used)];
  }
  return values.map((value) => (typeof value === "string" ? value : inspect(value))).join(" ");
}

let indent = "";
/** @type {Map<string, number>[]} */
const [counts, timers] = [new Map(), new Map()];

/** @param {unknown[]} values */
function log(...values) {
  const text = format(values);
  print(indent ? indent + text.replaceAll("\n", `\n${indent}`) : text);
}

/** @param {unknown[]} label */
function group(...label) {
  if (label.length > 0) log(...label);
  indent += "  ";
}

/** @type {(label?: string, ...values: unknown[]) => void} */
function timeLog(label = "default", ...values) {
  const started = timers.get(`${label}`);
  if (started === undefined) return log(`Warning: No such label '${label}'`);
  const millis = elapsed() - started;
  log("%s: %s", label, millis < 1000 ? `${Number(millis.toFixed(3))}ms` : `${(millis / 1000).toFixed(3)}s`, ...values);
}

export const console = {
  log,
  info: log,
  debug: log,
  warn: log,
  error: log,
  dirxml: log,
  /** @type {(value: unknown, options?: Options) => void} */
  dir: (value, options) => log(inspect(value, options)),
  /** @type {(rows: unknown, columns?: string[]) => void} */
  table: (rows, columns) => log(typeof rows === "object" && rows !== null ? load("web/table.js").table(rows, columns) : rows),
  /** @type {(condition: unknown, ...values: unknown[]) => void} */
  assert(condition, ...values) {
    if (!condition) log(values.length > 0 ? `Assertion failed: ${format(values)}` : "Assertion failed");
  },
  /** @param {unknown[]} values */
  trace: (...values) => log(Object.assign(new Error(format(values)), { name: "Trace" }).stack),
  group,
  groupCollapsed: group,
  groupEnd: () => void (indent = indent.slice(2)),
  count(label = "default") {
    counts.set(`${label}`, (counts.get(`${label}`) ?? 0) + 1);
    log(`${label}: ${counts.get(`${label}`)}`);
  },
  countReset: (label = "default") => void counts.delete(`${label}`),
  time: (label = "default") => void timers.set(`${label}`, elapsed()),
  timeLog,
  timeEnd(label = "default") {
    timeLog(label);
    timers.delete(`${label}`);
  },
  clear() {},
};
