// `structuredClone`.

const ERRORS = [EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError];
const BOXES = [Boolean, Number, String, BigInt];
const UNCLONEABLE = [Promise, WeakMap, WeakSet, WeakRef, FinalizationRegistry, Symbol, Iterator];

/** @param {unknown} value */
function refuse(value) {
  const shown = typeof value === "object" ? `#<${value?.constructor?.name}>` : String(value);
  return new DOMException(`${shown} could not be cloned.`, "DataCloneError");
}

/**
 * A copy that lacks the values inside, if the object can hold any.
 * @param {any} source
 * @param {(value: unknown) => any} copy
 */
function shell(source, copy) {
  if (Array.isArray(source)) return new Array(source.length);
  if (Object.getPrototypeOf(source) === Object.prototype) return {};
  if (source instanceof Date) return new Date(source.getTime());
  if (source instanceof RegExp) return new RegExp(source.source, source.flags);
  if (source instanceof Map) return new Map();
  if (source instanceof Set) return new Set();
  if (source instanceof ArrayBuffer) return source.slice(0);
  if (source instanceof DataView) return new DataView(copy(source.buffer), source.byteOffset, source.byteLength);
  if (ArrayBuffer.isView(source)) {
    const { buffer, byteOffset, length, [Symbol.toStringTag]: kind } = /** @type {Uint8Array} */ (source);
    return new globalThis[kind](copy(buffer), byteOffset, length);
  }
  if (source instanceof Error) {
    const Kind = ERRORS.find((kind) => kind.name === source.name) ?? Error;
    return Object.assign(new Kind(source.message, "cause" in source ? { cause: undefined } : {}), { stack: source.stack });
  }
  if (BOXES.some((box) => source instanceof box)) return Object(source.valueOf());
  if (UNCLONEABLE.some((kind) => source instanceof kind)) throw refuse(source);
  return {};
}

/**
 * @param {unknown[]} parameters The value, and options that may list buffers to `transfer`.
 */
export function structuredClone(...parameters) {
  if (parameters.length === 0) throw new TypeError('The "value" argument must be specified');
  const [root, options] = /** @type {[unknown, Options?]} */ (parameters);
  /** @type {Map<any, any>} */
  const copies = new Map();
  /** @param {unknown} value */
  const copy = (value) => {
    if (typeof value === "function" || typeof value === "symbol") throw refuse(value);
    if (typeof value !== "object" || value === null) return value;
    if (!copies.has(value)) copies.set(value, shell(value, copy));
    return copies.get(value);
  };

  const clone = copy(root);
  // A Map's iterator also visits what is added meanwhile, so no depth needs any stack.
  for (const [source, target] of copies) {
    if (target instanceof Map) for (const [key, value] of source) target.set(copy(key), copy(value));
    else if (target instanceof Set) for (const value of source) target.add(copy(value));
    else if (target instanceof Error && "cause" in target) target.cause = copy(source.cause);
    else if (Array.isArray(target) || Object.getPrototypeOf(target) === Object.prototype) {
      for (const key of Object.keys(source)) {
        const value = copy(source[key]);
        if (key !== "__proto__") target[key] = value;
        else Object.defineProperty(target, key, { value, writable: true, enumerable: true, configurable: true });
      }
    }
  }
  for (const buffer of options?.transfer ?? []) buffer.transfer();
  return clone;
}
