// Adds properties the way that built-in ones are made.

const { defineProperty, entries } = Object;
const { load: loadModule } = import.meta.host;

/** The rules of the running cell. Restoring the heap image sets them back. */
export const rules = { areOwn: false, catchSlips: false };

/** @type {Partial<LazyModules>} */
const loaded = Object.create(null);

/**
 * One of the host's modules, compiled when a cell first needs it.
 * @template {keyof LazyModules} Name
 * @param {Name} name
 * @returns {LazyModules[Name]}
 */
export function load(name) {
  return /** @type {LazyModules[Name]} */ (loaded[name] ??= loadModule(name));
}

/**
 * @param {object} target
 * @param {Record<string, unknown>} members
 */
export function defineHidden(target, members) {
  for (const [name, value] of entries(members)) {
    defineProperty(target, name, { value, writable: true, enumerable: false, configurable: true });
  }
}

/**
 * A global that is made when it is first read, and is an ordinary property from then on.
 * @param {string} name
 * @param {() => unknown} make
 * @param {boolean} [enumerable]
 */
export function defineLazyGlobal(name, make, enumerable = false) {
  const global = globalThis;
  /** @param {unknown} value */
  const set = (value) => {
    Reflect.defineProperty(global, name, { value, writable: true, enumerable, configurable: true });
    return value;
  };
  defineProperty(global, name, { get: () => set(make()), set, enumerable, configurable: true });
}
