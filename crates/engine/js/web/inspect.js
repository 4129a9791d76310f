// Shows a value as Node's `util.inspect` does.

import { rules } from "../define.js";
import { withoutMedia } from "../printing.js";
import { enclose, grid } from "./layout.js";

const { peek } = import.meta.host;

const CUSTOM = Symbol.for("nodejs.util.inspect.custom");
const LONGEST_STRING = 10000;
/** A value with more levels inside it than this never goes on one line. */
const JOINED_LEVELS = 3;
/** @type {Record<string, string>} */
const ESCAPES = { "\n": "\\n", "\t": "\\t", "\r": "\\r", "\b": "\\b", "\f": "\\f", "\\": "\\\\", "'": "\\'" };

/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** @param {string} text */
function quote(text) {
  const mark = ["'", '"', "`"].find((mark) => !text.includes(mark) && (mark !== "`" || !text.includes("${"))) ?? "'";
  const escaped = text.replace(/[\p{Cc}\p{Cs}\\']/gu, (character) => {
    if (character === "'" && mark !== "'") return character;
    const code = character.charCodeAt(0).toString(16);
    return ESCAPES[character] ?? (code.length > 2 ? `\\u${code}` : `\\x${code.toUpperCase().padStart(2, "0")}`);
  });
  return mark + escaped + mark;
}

/**
 * The name of the nearest class of an object, or `null` if it has no prototype.
 * @param {object} value
 */
function className(value) {
  for (let owner = value; owner !== null; owner = Object.getPrototypeOf(owner)) {
    const constructor = Object.getOwnPropertyDescriptor(owner, "constructor")?.value;
    const isClass = typeof constructor === "function" && constructor.name && constructor !== Iterator;
    if (isClass && constructor.prototype && value instanceof constructor) return `${constructor.name}`;
  }
  return Object.getPrototypeOf(value) === null ? null : "Object";
}

/** @param {Function} value */
function describeFunction(value) {
  if (!/^class\b[^(]/.test(Function.prototype.toString.call(value))) {
    return `[${className(value) ?? "Function"}${value.name ? `: ${value.name}` : " (anonymous)"}]`;
  }
  const parent = Object.getPrototypeOf(value)?.name;
  return `[class ${value.name || "(anonymous)"}${parent ? ` extends ${parent}` : ""}]`;
}

/**
 * @param {Error} error
 * @param {string | null} name Its class, which the trace of a subclass with no `name` lacks.
 */
function describeError(error, name) {
  let trace = `${error.stack || Error.prototype.toString.call(error)}`;
  if (name?.endsWith("Error") && !trace.startsWith(name) && name.includes(`${error.name}`)) trace = trace.replace(`${error.name}`, name);
  return trace.includes("\n    at ") ? trace : `[${trace}]`;
}

/**
 * How one object is shown, apart from its own properties.
 * @typedef {object} Shape
 * @property {string} [alone] What stands for the object. Braces follow only if it has properties.
 * @property {string} [prefix] What comes before the brackets.
 * @property {() => string[]} [items]
 * @property {boolean} [isList]
 * @property {(string | symbol)[]} [keys] The properties to show, if not the enumerable ones.
 */

class Inspector {
  /** @type {object[]} */
  #ancestors = [];
  /** @type {Map<object, number>} */
  #cycles = new Map();
  #indent = 0;
  /** The level of the object that was opened last. */
  #latestLevel = 0;

  /** @param {Options} options */
  constructor({ depth = 2, maxArrayLength = 100, breakLength = 80 }) {
    this.depth = depth ?? Infinity;
    this.maxArrayLength = maxArrayLength ?? Infinity;
    this.breakLength = breakLength;
  }

  /**
   * @param {any} value
   * @returns {string}
   */
  show(value) {
    if (typeof value === "string") return this.#string(value);
    if (typeof value === "bigint") return rules.catchSlips && !Number.isSafeInteger(Number(value)) ? `${value}` : `${value}n`;
    if (Object(value) !== value) return Object.is(value, -0) ? "-0" : String(value);
    if (typeof value[CUSTOM] === "function" && value.constructor?.prototype !== value) {
      const depth = this.depth - this.#ancestors.length;
      const shown = value[CUSTOM](depth, { depth }, inspect);
      if (typeof shown === "string") return this.#indented(shown);
      if (shown !== value) return this.show(shown);
    }
    if (!this.#ancestors.includes(value)) return this.#object(value);
    if (!this.#cycles.has(value)) this.#cycles.set(value, this.#cycles.size + 1);
    return `[Circular *${this.#cycles.get(value)}]`;
  }

  /** @param {string} text */
  #indented(text) {
    return text.replaceAll("\n", `\n${" ".repeat(this.#indent)}`);
  }

  /** @param {string} whole */
  #string(whole) {
    const text = whole.slice(0, LONGEST_STRING);
    const isLong = text.length > Math.max(16, this.breakLength - this.#indent - 4);
    const shown = this.#indented((isLong ? text.split(/(?<=\n)/) : [text]).map(quote).join(" +\n  "));
    return text === whole ? shown : `${shown}... ${counted(whole.length - text.length, "more character")}`;
  }

  /** @param {unknown} value */
  #inner(value) {
    this.#indent += 2;
    const shown = this.show(value);
    this.#indent -= 2;
    return shown;
  }

  /** @type {(owner: object, key: string | symbol) => string} */
  #propertyValue(owner, key) {
    const { value, get, set } = Object.getOwnPropertyDescriptor(owner, key) ?? { value: Reflect.get(owner, key) };
    return get || set ? `[${[get && "Getter", set && "Setter"].filter(Boolean).join("/")}]` : this.#inner(value);
  }

  /** @type {(owner: object, key: string | symbol) => string} */
  #property(owner, key) {
    const isHidden = typeof key === "symbol" || !Object.prototype.propertyIsEnumerable.call(owner, key);
    const name = String(key);
    const label = isHidden ? `[${name}]` : name === "__proto__" ? "['__proto__']" : /^[a-z_]\w*$/i.test(name) ? name : quote(name);
    return `${label}: ${this.#propertyValue(owner, key)}`;
  }

  /** @type {<Item>(items: Iterable<Item>, size: number, show: (item: Item) => string) => string[]} */
  #some(items, size, show) {
    const shown = Iterator.from(items).take(this.maxArrayLength).map(show).toArray();
    return size > shown.length ? [...shown, `... ${counted(size - shown.length, "more item")}`] : shown;
  }

  /**
   * @param {unknown[]} array
   * @param {string[]} indexes Those that are no holes.
   */
  #elements(array, indexes) {
    const shown = [];
    let next = 0;
    for (const index of [...indexes.slice(0, this.maxArrayLength).map(Number), array.length]) {
      if (index > next && shown.length < this.maxArrayLength) {
        shown.push(`<${counted(index - next, "empty item")}>`);
        next = index;
      }
      if (index === array.length || shown.length >= this.maxArrayLength) break;
      shown.push(this.#propertyValue(array, `${next++}`));
    }
    return next < array.length ? [...shown, `... ${counted(array.length - next, "more item")}`] : shown;
  }

  /**
   * @param {any} value
   * @param {string | null} name
   * @returns {Shape}
   */
  #shape(value, name) {
    const tag = value[Symbol.toStringTag];
    const title = (size = "") => `${name === null ? `[Object${size}: null prototype]` : name + size}${typeof tag === "string" && tag && tag !== name ? ` [${tag}]` : ""} `;
    if (Array.isArray(value)) {
      const all = Object.keys(value);
      const end = all.findLastIndex((key) => /^(0|[1-9]\d*)$/.test(key)) + 1;
      const prefix = name === "Array" ? "" : title(`(${value.length})`);
      return { prefix, isList: true, keys: all.slice(end), items: () => this.#elements(value, all.slice(0, end)) };
    }
    if (name === "Object" && tag === undefined) return {};
    if (typeof value === "function") return { alone: describeFunction(value) };
    if (value instanceof Error) {
      const trace = describeError(value, name);
      /** @param {string} key */
      const isInTrace = (key) => ["name", "message", "stack"].includes(key) && trace.includes(Reflect.get(value, key));
      const keys = new Set([...Object.keys(value), ...["cause", "errors"].filter((key) => Object.hasOwn(value, key))]);
      return { alone: this.#indented(trace), keys: [...keys].filter((key) => !isInTrace(key)) };
    }
    if (value instanceof Date) return { alone: value.toJSON() ?? "Invalid Date" };
    if (value instanceof RegExp) return { alone: `${value}` };
    if ([Number, String, Boolean, BigInt, Symbol].some((box) => value instanceof box)) {
      return { alone: `[${name}: ${this.show(value.valueOf())}]`, keys: [] };
    }
    if (value instanceof Map || value instanceof Set) {
      /** @param {[unknown, unknown]} entry */
      const show = ([key, item]) => (value instanceof Map ? `${this.#inner(key)} => ` : "") + this.#inner(item);
      return { prefix: title(`(${value.size})`), items: () => this.#some(value.entries(), value.size, show) };
    }
    if (tag === "Map Iterator" || tag === "Set Iterator") {
      // Only reading it shows what it has, so it is then given the same items to hand out again.
      const remaining = [...value];
      const again = remaining.values();
      Object.defineProperty(value, "next", { value: () => again.next(), writable: true, configurable: true });
      return { prefix: `[${tag}] `, keys: [], items: () => this.#some(remaining, remaining.length, (item) => this.#inner(item)) };
    }
    if (ArrayBuffer.isView(value) && !(value instanceof DataView)) {
      const array = /** @type {Uint8Array} */ (value);
      const items = () => this.#some(array, array.length, (item) => this.show(item));
      return { prefix: title(`(${array.length})`), isList: true, keys: [], items };
    }
    return { prefix: title(), items: () => this.#internals(value) };
  }

  /** @param {unknown} value */
  #internals(value) {
    if (value instanceof WeakMap || value instanceof WeakSet) return ["<items unknown>"];
    if (value instanceof ArrayBuffer) {
      const bytes = value.detached ? [] : (new Uint8Array(value.slice(0, this.maxArrayLength)).toHex().match(/../g) ?? []);
      const more = value.byteLength > bytes.length ? ` ... ${counted(value.byteLength - bytes.length, "more byte")}` : "";
      return [`[Uint8Contents]: <${bytes.join(" ")}${more}>`, `byteLength: ${value.byteLength}`];
    }
    if (!(value instanceof Promise)) return [];
    const [state, result] = peek(value);
    return [state === "pending" ? "<pending>" : `${state === "rejected" ? "<rejected> " : ""}${this.#inner(result)}`];
  }

  /** @param {any} value */
  #object(value) {
    if (rules.areOwn) value = withoutMedia(value);
    const [name, level] = [className(value), this.#ancestors.length];
    const { alone, prefix = "", items = () => [], isList, ...shape } = this.#shape(value, name);
    const keys = shape.keys ?? Reflect.ownKeys(value).filter((key) => Object.prototype.propertyIsEnumerable.call(value, key));
    const [open, close] = isList ? "[]" : "{}";
    if (keys.length === 0) {
      if (alone !== undefined) return alone;
      const isEmpty = isList ? value.length === 0 : (value.size ?? 0) === 0 && !hasInternals(value);
      if (isEmpty) return prefix + open + close;
    }
    if (level > this.depth) return name === null ? "[Object: null prototype]" : `[${name}]`;

    this.#ancestors.push(value);
    this.#latestLevel = level;
    const parts = [...items(), ...keys.map((key) => this.#property(value, key))];
    this.#ancestors.pop();
    if (parts.length === 0) return prefix + open + close;

    const head = `${this.#cycles.has(value) ? `<ref *${this.#cycles.get(value)}> ` : ""}${alone === undefined ? prefix : `${alone} `}`;
    const rows = isList && parts.length > 6 ? this.#grid(value, parts) : undefined;
    const mayJoin = !rows && this.#latestLevel - level < JOINED_LEVELS;
    return enclose(head + open, rows ?? parts, close, { indent: this.#indent, breakLength: this.breakLength, mayJoin });
  }

  /** @type {(list: unknown[], parts: string[]) => string[] | undefined} */
  #grid(list, parts) {
    const alignsRight = parts.every((_, index) => typeof list[index] === "number" || typeof list[index] === "bigint");
    return grid(parts, { room: this.breakLength - this.#indent, alignsRight, hasTail: parts.length > this.maxArrayLength });
  }
}

/** @param {object} value */
const hasInternals = (value) => [WeakMap, WeakSet, ArrayBuffer, Promise, Iterator].some((kind) => value instanceof kind);

/**
 * @param {unknown} value
 * @param {Options} [options]
 */
export function inspect(value, options = {}) {
  return new Inspector(options).show(value);
}
