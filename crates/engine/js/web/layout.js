// Where the lines of an inspected value break. The numbers here are the ones that give Node's layout.

const WIDE = /[\p{Emoji_Presentation}\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff01-\uff60\uffe0-\uffe6]/gu;
const MOST_COLUMNS = 12;
/** How many times taller than wide a character looks. */
const CHARACTER_SHAPE = 2.5;
const SEPARATOR = ", ";

/**
 * In columns of a terminal.
 * @param {string} text
 */
export function width(text) {
  return /^[ -~]*$/.test(text) ? text.length : [...text.replace(/\p{M}/gu, "").replace(WIDE, "  ")].length;
}

/**
 * Puts the short items of a long list in a grid that is about square. `undefined` if they do not suit one.
 * @param {string[]} items
 * @param {{ room: number, alignsRight: boolean, hasTail: boolean }} settings The tail counts the items left out.
 */
export function grid(items, { room, alignsRight, hasTail }) {
  const cells = hasTail ? items.slice(0, -1) : items;
  const widths = cells.map(width);
  const total = widths.reduce((sum, size) => sum + size + SEPARATOR.length, 0);
  const widest = widths.reduce((most, size) => Math.max(most, size), 0);
  const pitch = widest + SEPARATOR.length;
  const isEven = total / pitch > 5 || widest <= 6;
  if (3 * pitch >= room || !isEven) return undefined;

  const usualWidth = Math.max(pitch - 3 - Math.sqrt(pitch - total / items.length), 1);
  const square = Math.round(Math.sqrt(CHARACTER_SHAPE * usualWidth * cells.length) / usualWidth);
  const count = Math.min(square, Math.floor(room / pitch), MOST_COLUMNS);
  if (count <= 1) return undefined;

  const columnWidths = new Array(count).fill(0);
  widths.forEach((size, index) => (columnWidths[index % count] = Math.max(columnWidths[index % count], size)));
  const rows = [];
  for (let start = 0; start < cells.length; start += count) {
    const row = cells.slice(start, start + count).map((text, column, { length }) => {
      const [padding, separator] = [" ".repeat(columnWidths[column] - widths[start + column]), column + 1 < length ? SEPARATOR : ""];
      return alignsRight ? padding + text + separator : text + (separator && separator + padding);
    });
    rows.push(row.join(""));
  }
  return hasTail ? [...rows, items[items.length - 1]] : rows;
}

/**
 * @param {string} open
 * @param {string[]} items
 * @param {string} close
 * @param {{ indent: number, breakLength: number, mayJoin: boolean }} settings
 */
export function enclose(open, items, close, { indent, breakLength, mayJoin }) {
  const MARGIN = 10;
  const length = items.reduce((sum, item) => sum + item.length + SEPARATOR.length, indent + open.length + MARGIN);
  const line = mayJoin && length <= breakLength ? `${open} ${items.join(SEPARATOR)} ${close}` : "\n";
  if (!line.includes("\n")) return line;
  const lineBreak = `\n${" ".repeat(indent)}`;
  return `${open}${lineBreak}  ${items.join(`,${lineBreak}  `)}${lineBreak}${close}`;
}
