// `CSV`.

import { textOf } from "./text.js";

const { parseCsv, writeCsv } = import.meta.host;

/** Other libraries' names for what always happens here. */
const IMPLIED_OPTIONS = ["skipEmptyLines", "skip_empty_lines", "bom"];

/**
 * To ignore an option of another library would give other rows than the script expects.
 * @type {(method: string, options: Options, known: string[]) => void}
 */
function checkOptions(method, options, known) {
  const unknown = Object.keys(options).find((name) => ![...known, ...IMPLIED_OPTIONS].includes(name));
  if (!unknown) return;
  const advice = method === "parse" ? " Every field is a string: convert it with Number(field)" : "";
  throw new TypeError(`CSV.${method} has no option ${unknown}, only ${known.join(", ")}.${advice}`);
}

/** @param {unknown} delimiter */
function byteOf(delimiter) {
  if (typeof delimiter !== "string" || !/^[\t -~]$/.test(delimiter)) throw new TypeError("The delimiter must be one ASCII character");
  return delimiter.charCodeAt(0);
}

/**
 * Spreadsheets in much of the world save with semicolons, so the first line decides.
 * @param {string} text
 */
function delimiterOf(text) {
  const first = text.slice(0, 10_000).trimStart().replace(/"[^"]*"/g, "").split(/[\r\n]/, 1)[0];
  /** @param {string} mark */
  const count = (mark) => first.split(mark).length;
  return [",", ";", "\t"].reduce((best, mark) => (count(mark) > count(best) ? mark : best));
}

/** @type {(input: unknown, options?: Options) => unknown[]} */
function parse(input, options = {}) {
  checkOptions("parse", options, ["header", "delimiter", "columns"]);
  const hasHeader = options.header ?? options.columns ?? true;
  if (typeof hasHeader !== "boolean") throw new TypeError("CSV.parse takes no names for columns. With { header: false }, rows are arrays");
  const whole = textOf(input, "CSV.parse").replace(/^\uFEFF/, "");
  // Excel reads and writes this line.
  const [declaration = "", declared] = /^sep=(.)\r?\n/.exec(whole) ?? [];
  const text = whole.slice(declaration.length);
  return parseCsv(text, hasHeader, byteOf(options.delimiter ?? declared ?? delimiterOf(text)));
}

/** @param {unknown} value */
function fieldOf(value) {
  if (value instanceof Date) return value.toISOString();
  if (typeof value === "number" && !Number.isFinite(value)) throw new TypeError(`CSV.stringify was given ${value}`);
  return typeof value === "object" && value !== null ? JSON.stringify(value) : `${value ?? ""}`;
}

/** @type {(rows: any[], options?: Options) => string} */
function stringify(rows, options = {}) {
  checkOptions("stringify", options, ["header", "delimiter", "columns"]);
  const { header = true, delimiter = ",", columns } = options;
  const areLists = Array.isArray(rows) && rows.every(Array.isArray);
  if (!areLists && !(Array.isArray(rows) && rows.every((row) => typeof row === "object" && row !== null && !Array.isArray(row)))) {
    throw new TypeError("CSV.stringify expects an array of objects, or an array of arrays");
  }
  /** @type {string[]} */
  const names = columns ?? (areLists ? [] : [...new Set(rows.flatMap(Object.keys))]);
  const lists = areLists ? rows : rows.map((row) => names.map((name) => (Object.hasOwn(row, name) ? row[name] : undefined)));
  const all = header && names.length > 0 ? [names, ...lists] : lists;
  return writeCsv(all.map((list) => Array.from(list, fieldOf)), byteOf(delimiter));
}

export const CSV = { parse, stringify };
