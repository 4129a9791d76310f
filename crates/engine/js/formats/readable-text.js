// `innerText`: an HTML element's text as a browser would lay it out without a style sheet.

const UNSEEN = /^(script|style|template|noscript|head)$/;
const BLOCK = /^(address|article|aside|blockquote|d[dlt]|div|fieldset|figcaption|figure|footer|form|h[1-6r]|header|li|main|nav|[ou]l|p|pre|section|table|tr)$/;

/** @typedef {{ nodeType: number, textContent: string, childNodes: any[], localName?: string, nextElementSibling: unknown }} Shown */

/** @param {Shown} element */
export function readableText(element) {
  /** @type {string[]} */
  const parts = [];
  /** What must stand between the text so far and the next. */
  let gap = "";
  /** @param {string} text */
  const write = (text) => {
    parts.push(parts.length > 0 ? gap : "", text);
    gap = "";
  };
  /** @param {Shown} node */
  const visit = (node) => {
    const name = node.localName ?? "";
    if (node.nodeType === 3) {
      const text = node.textContent.replace(/[ \t\r\n]+/g, " ");
      if (text.startsWith(" ")) gap ||= " ";
      if (text.trim()) write(text.replace(/^ | $/g, ""));
      if (text.endsWith(" ")) gap ||= " ";
    } else if (node === element || !UNSEEN.test(name)) {
      if (BLOCK.test(name) || name === "br") gap = "\n";
      if (name === "pre") write(node.textContent);
      else node.childNodes.forEach(visit);
      if (BLOCK.test(name)) gap = "\n";
      else if (/^t[dh]$/.test(name) && node.nextElementSibling) gap = gap.replace(/[ \n]/, "") + "\t";
    }
  };
  visit(element);
  return parts.join("");
}
