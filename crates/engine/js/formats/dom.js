// `DOMParser`. The tree stays in Rust, and a node gets its object when a script first reaches it.

import { Document } from "./nodes.js";
import { textOf } from "./text.js";

export { Node } from "./nodes.js";

const { parseDocument, dropDocument } = import.meta.host;

/** About what a tree takes in memory for each tag, with its text node, and for each character. */
const [TAG_BYTES, CHARACTER_BYTES] = [256, 2];
/** Documents that nothing can reach are dropped whenever this much more has been parsed. */
const SWEEP_BYTES = 4 << 20;

/** @type {Map<number, WeakRef<object>>} */
const trees = new Map();
let [parsed, unsweptBytes] = [0, 0];

function sweep() {
  for (const [number, tree] of trees) {
    if (tree.deref()) continue;
    dropDocument(number);
    trees.delete(number);
  }
  unsweptBytes = 0;
}

/** @param {string} text */
function treeBytes(text) {
  let tags = 4;
  for (let at = text.indexOf("<"); at >= 0; at = text.indexOf("<", at + 1)) tags++;
  return tags * TAG_BYTES + text.length * CHARACTER_BYTES;
}

export class DOMParser {
  /**
   * @param {unknown} input
   * @param {unknown} type
   */
  parseFromString(input, type) {
    const text = textOf(input, "parseFromString");
    const isXml = /[/+]xml$/.test(`${type}`);
    if (!isXml && type !== "text/html") throw new TypeError('parseFromString needs the type "text/html" or "text/xml"');
    // Nothing touches this buffer. It stands for the tree in the cell's memory limit, and in the schedule of collections.
    const weight = new ArrayBuffer(treeBytes(text));
    unsweptBytes += weight.byteLength;
    if (unsweptBytes > SWEEP_BYTES) sweep();

    const tree = { number: ++parsed, isXml, weight, nodes: new Map(), lists: new Map() };
    parseDocument(tree.number, text, isXml);
    trees.set(tree.number, new WeakRef(tree));
    return new Document(tree, 0);
  }
}
