// The nodes of a parsed document: the part of the DOM that reads, and `remove`.

import { load } from "../define.js";
import { readableText } from "./readable-text.js";

const { describeNode, relatives, select, nodeText, nodeHtml, removeNode } = import.meta.host;

/** @typedef {{ number: number, isXml: boolean, nodes: Map<number, Node>, lists: Map<string, any> }} Tree */

const [ELEMENT, TEXT, COMMENT, DOCUMENT] = [1, 3, 8, 9];
const HTML = "http://www.w3.org/1999/xhtml";

/** @type {WeakMap<Node, { tree: Tree, address: NodeAddress, description: ReturnType<typeof describeNode> }>} */
const states = new WeakMap();
const stateOf = (/** @type {Node} */ node) => /** @type {NonNullable<ReturnType<typeof states.get>>} */ (states.get(node));

/** @template Item @extends {Array<Item>} */
class NodeList extends Array {
  static get [Symbol.species]() { return Array; }
  /** @param {number} index */
  item(index) { return this[index] ?? null; }
}

/** @type {(node: Node, numbers: number[]) => any[]} */
function wrap(node, numbers) {
  const { tree } = stateOf(node);
  return numbers.map((number) => {
    const known = tree.nodes.get(number);
    if (known) return known;
    const description = describeNode([tree.number, number]);
    return new (description[0] === ELEMENT ? Element : Node)(tree, number, description);
  });
}

/** @type {(node: Node, relation: Relation) => Node[]} */
const related = (node, relation) => wrap(node, relatives(stateOf(node).address, relation));

/** @type {(node: Node, selector: unknown, among: Among) => Element[]} */
function find(node, selector, among) {
  const { tree, address } = stateOf(node);
  // In a browser too it would match nothing.
  if (tree.isXml && `${selector}`.replace(/\[[^\]]*\]/g, "").includes("\\:")) {
    throw new SyntaxError('A selector cannot name a prefix: leave it out, or use getElementsByTagName("prefix:name")');
  }
  return wrap(node, select(address, `${selector}`, among));
}

/** @param {unknown} name */
const escaped = (name) => `${name}`.replace(/^\d|[^\w\u0080-\uffff]/g, (c) => `\\${c.charCodeAt(0).toString(16)} `);
/** @param {string} text */
const entities = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
/** @type {<Item>(items: Item[]) => NodeList<Item>} */
const list = (items) => Object.setPrototypeOf(items, NodeList.prototype);

/**
 * Loops read `table.rows[i]` at each turn, so such a list is kept until the tree changes.
 * @type {<Item>(node: Node, name: string, make: () => Item[]) => NodeList<Item>}
 */
function kept(node, name, make) {
  const { tree, address } = stateOf(node);
  const key = `${address[1]} ${name}`;
  if (!tree.lists.has(key)) tree.lists.set(key, list(make()));
  return tree.lists.get(key);
}

/** @type {(node: Node, selector: string) => NodeList<Element>} */
const collection = (node, selector) => kept(node, `? ${selector}`, () => find(node, selector, "all"));

/** @type {(node: Node | null, step: "nextSibling" | "previousSibling") => Node | null} */
function nextElement(node, step) {
  do node = node && node[step];
  while (node && node.nodeType !== ELEMENT);
  return node;
}

/** @param {Node} node @returns {string} */
function asXml(node) {
  if (!(node instanceof Element)) return node.nodeType === COMMENT ? `<!--${node.textContent}-->` : entities(node.textContent);
  const attributes = node.attributes.map(({ name, value }) => ` ${name}="${entities(value).replaceAll('"', "&quot;")}"`);
  return `<${node.tagName}${attributes.join("")}${node.firstChild ? `>${node.innerHTML}</${node.tagName}>` : "/>"}`;
}

export class Node {
  static ELEMENT_NODE = ELEMENT;
  static TEXT_NODE = TEXT;
  static COMMENT_NODE = COMMENT;
  static DOCUMENT_NODE = DOCUMENT;

  /**
   * @param {Tree} tree
   * @param {number} number
   */
  constructor(tree, number, description = describeNode([tree.number, number])) {
    states.set(this, { tree, address: [tree.number, number], description });
    tree.nodes.set(number, this);
  }

  get nodeType() { return stateOf(this).description[0]; }
  /** @returns {string} */
  get nodeName() { return { [TEXT]: "#text", [COMMENT]: "#comment", [DOCUMENT]: "#document" }[this.nodeType] ?? ""; }
  get textContent() { return nodeText(stateOf(this).address); }
  set textContent(_) { throw new TypeError("A parsed document can be changed only with remove()"); }
  get nodeValue() { return this.nodeType === TEXT || this.nodeType === COMMENT ? this.textContent : null; }
  get data() { return this.nodeValue ?? undefined; }
  get ownerDocument() { return wrap(this, [0])[0]; }
  /** @returns {Node | null} */
  get parentNode() { return related(this, "parent")[0] ?? null; }
  /** @returns {Element | null} */
  get parentElement() { return this.parentNode instanceof Element ? this.parentNode : null; }
  /** @returns {NodeList<Node>} */
  get childNodes() { return kept(this, "nodes", () => related(this, "children")); }
  get firstChild() { return this.childNodes.item(0); }
  /** @returns {Node | null} */
  get lastChild() { return this.childNodes.at(-1) ?? null; }
  /** @returns {Node | null} */
  get nextSibling() { return related(this, "next")[0] ?? null; }
  /** @returns {Node | null} */
  get previousSibling() { return related(this, "previous")[0] ?? null; }
  get nextElementSibling() { return nextElement(this, "nextSibling"); }
  get previousElementSibling() { return nextElement(this, "previousSibling"); }
  hasChildNodes() { return this.childNodes.length > 0; }
  /** @param {Node} child */
  removeChild(child) { return child.remove(), child; }

  remove() {
    removeNode(stateOf(this).address);
    stateOf(this).tree.lists.clear();
  }

  /** Printing a node shows its markup. */
  toJSON() { return this.textContent; }
}

class Parent extends Node {
  /** @returns {NodeList<Element>} */
  get children() { return kept(this, "elements", () => this.childNodes.filter((node) => node instanceof Element)); }
  get childElementCount() { return this.children.length; }
  get firstElementChild() { return this.children.item(0); }
  /** @returns {Element | null} */
  get lastElementChild() { return this.children.at(-1) ?? null; }
  /** @param {unknown} selector @returns {Element | null} */
  querySelector(selector) { return find(this, selector, "first")[0] ?? null; }
  /** @param {unknown} selector */
  querySelectorAll(selector) { return list(find(this, selector, "all")); }
  /** @param {string} names */
  getElementsByClassName(names) { return collection(this, names.trim().split(/\s+/).map((name) => `.${escaped(name)}`).join("")); }

  /** @param {string} name */
  getElementsByTagName(name) {
    if (!stateOf(this).tree.isXml || name === "*") return this.getElementsByTagNameNS("*", name);
    const local = name.slice(name.indexOf(":") + 1);
    return kept(this, `tag ${name}`, () => this.getElementsByTagNameNS("*", local).filter(({ tagName }) => tagName === name));
  }

  /**
   * @param {string | null} namespace
   * @param {string} name
   */
  getElementsByTagNameNS(namespace, name) {
    const named = collection(this, name === "*" ? name : escaped(name));
    return namespace === "*" ? named : kept(this, `ns ${name} ${namespace}`, () => named.filter((element) => element.namespaceURI === (namespace || null)));
  }
}

class Element extends Parent {
  /** @returns {string | null} */
  get prefix() { return stateOf(this).description[1] ?? null; }
  get localName() { return stateOf(this).description[2]; }
  get namespaceURI() { return stateOf(this).description[3] || null; }
  /** @returns {boolean} */
  get #isHtml() { return !stateOf(this).tree.isXml && this.namespaceURI === HTML; }
  /** @returns {string} */
  get tagName() { return this.#isHtml ? this.localName.toUpperCase() : (this.prefix ? `${this.prefix}:` : "") + this.localName; }
  get nodeName() { return this.tagName; }
  get attributes() { return list(stateOf(this).description[4].map(([name, value]) => ({ name, value }))); }
  getAttributeNames() { return this.attributes.map(({ name }) => name); }
  /** @param {string} name */
  hasAttribute(name) { return this.getAttribute(name) !== null; }
  get className() { return this.getAttribute("class") ?? ""; }
  /** @returns {string} */
  get innerText() { return this.#isHtml ? readableText(this) : this.textContent; }
  /** @returns {string} */
  get innerHTML() { return stateOf(this).tree.isXml ? this.childNodes.map(asXml).join("") : nodeHtml(stateOf(this).address, true); }
  get outerHTML() { return stateOf(this).tree.isXml ? asXml(this) : nodeHtml(stateOf(this).address, false); }
  get rows() { return collection(this, ":scope > tr, :scope > :is(thead, tbody, tfoot) > tr"); }
  get cells() { return collection(this, ":scope > td, :scope > th"); }
  get tBodies() { return collection(this, ":scope > tbody"); }
  get tHead() { return this.querySelector(":scope > thead"); }
  get options() { return collection(this, "option"); }
  get text() { return this.textContent; }
  /** @returns {number} */
  get cellIndex() { return this.parentElement?.cells.indexOf(this) ?? -1; }
  /** @returns {number} */
  get rowIndex() { return this.closest("table")?.rows.indexOf(this) ?? -1; }
  /** @param {unknown} selector */
  matches(selector) { return find(this, selector, "self").length > 0; }
  /** @param {unknown} selector */
  closest(selector) { return find(this, selector, "closest")[0] ?? null; }
  toJSON() { return this.outerHTML; }

  /** @param {string} name */
  getAttribute(name) {
    const wanted = this.#isHtml ? name.toLowerCase() : name;
    return stateOf(this).description[4].find(([known]) => known === wanted)?.[1] ?? null;
  }

  /** @returns {string | undefined} */
  get value() {
    if (this.localName === "select") return (this.querySelector("[selected]") ?? this.querySelector("option"))?.value ?? "";
    const usual = /^(checkbox|radio)$/i.test(this.getAttribute("type") ?? "") ? "on" : "";
    return this.getAttribute("value") ?? (["textarea", "option"].includes(this.localName) ? this.textContent : usual);
  }

  get classList() {
    const names = this.className.split(/\s+/).filter(Boolean);
    return Object.defineProperty(names, "contains", { value: (/** @type {string} */ name) => names.includes(name) });
  }

  get dataset() {
    const data = this.attributes.filter(({ name }) => name.startsWith("data-"));
    return Object.fromEntries(data.map(({ name, value }) => [name.slice("data-".length).replace(/-([a-z])/g, (_, c) => c.toUpperCase()), value]));
  }
}

for (const name of ["id", "alt", "title", "name", "type", "content", "rel", "lang", "method", "dateTime", "placeholder", "target"]) {
  Object.defineProperty(Element.prototype, name, { get() { return this.getAttribute(name) ?? ""; } });
}
for (const name of ["href", "src", "action"]) {
  Object.defineProperty(Element.prototype, name, {
    get() {
      const [written, base] = [this.getAttribute(name), collection(this.ownerDocument, "base[href]")[0]?.getAttribute("href")];
      return written !== null && base ? (load("web/url.js").URL.parse(written, base)?.toString() ?? written) : (written ?? "");
    },
  });
}
for (const name of ["colSpan", "rowSpan"]) {
  Object.defineProperty(Element.prototype, name, { get() { return Number(this.getAttribute(name)) || 1; } });
}
for (const name of ["checked", "selected", "disabled", "hidden"]) {
  Object.defineProperty(Element.prototype, name, { get() { return this.hasAttribute(name); } });
}

export class Document extends Parent {
  get documentElement() { return this.firstElementChild; }
  get head() { return this.querySelector("head"); }
  get body() { return this.querySelector("body"); }
  get links() { return collection(this, "a[href], area[href]"); }
  get title() { return this.querySelector("title")?.textContent.trim().replace(/\s+/g, " ") ?? ""; }
  /** @param {unknown} id */
  getElementById(id) { return id === "" ? null : this.querySelector(`#${escaped(id)}`); }
  toJSON() { return this.documentElement?.outerHTML ?? ""; }
}
