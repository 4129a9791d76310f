// `console.table`.

import { inspect } from "./inspect.js";
import { width } from "./layout.js";

/** @param {unknown} value */
function cell(value) {
  const isWide = typeof value === "object" && value !== null && !Array.isArray(value) && Object.keys(value).length > 2;
  return inspect(value, { depth: isWide ? -1 : 0, maxArrayLength: 3, breakLength: Infinity });
}

/**
 * The heading and then the cells of each column. A missing cell is a hole.
 * @param {object} data
 * @param {string[] | undefined} wanted
 * @returns {string[][]}
 */
function columnsOf(data, wanted) {
  if (data instanceof Map || data instanceof Set) {
    const values = [...data.values()].map(cell);
    const keys = data instanceof Map ? [["Key", ...[...data.keys()].map(cell)]] : [];
    return [["(iteration index)", ...values.map((_, index) => `${index}`)], ...keys, ["Values", ...values]];
  }
  /** @type {Record<string, string[]>} */
  const named = Object.create(null);
  const plain = ["Values"];
  Object.values(data).forEach((row, index) => {
    const isObject = Object(row) === row;
    if (!isObject && !wanted) plain[index + 1] = cell(row);
    for (const key of wanted ?? (isObject ? Object.keys(row) : [])) {
      named[key] ??= [key];
      if (isObject && Object.hasOwn(row, key)) named[key][index + 1] = cell(row[key]);
    }
  });
  return [["(index)", ...Object.keys(data)], ...Object.values(named), ...(plain.length > 1 ? [plain] : [])];
}

/**
 * @param {object} data
 * @param {string[]} [wanted]
 */
export function table(data, wanted) {
  const columns = columnsOf(data, wanted);
  const widths = columns.map((column) => column.reduce((most, text) => Math.max(most, width(text)), 0));
  /** @param {string} joints */
  const rule = ([left, middle, right]) => left + widths.map((size) => "─".repeat(size + 2)).join(middle) + right;
  const [heading, ...rows] = columns[0].map((_, row) => {
    const cells = columns.map(({ [row]: text = "" }, index) => text + " ".repeat(widths[index] - width(text)));
    return `│ ${cells.join(" │ ")} │`;
  });
  return [rule("┌┬┐"), heading, rule("├┼┤"), ...rows, rule("└┴┘")].join("\n");
}
