// `require`, for the modules that a script could import.

import { defineHidden } from "./define.js";

const { require: namespaceOf } = import.meta.host;

/** @type {Map<string, unknown>} */
const required = new Map();

/**
 * What the package's CommonJS form would export: its default export, if that can stand for the whole.
 * @param {Record<string, any>} namespace
 */
function exportsOf(namespace) {
  const main = namespace.default;
  const lacking = Object.entries(namespace).filter(([name]) => name !== "default" && !(name in Object(main)));
  if (lacking.length === 0) return main;
  if (typeof main !== "function" || !Object.isExtensible(main)) return namespace;
  defineHidden(main, Object.fromEntries(lacking));
  return main;
}

/** @param {unknown} name */
export function require(name) {
  if (typeof name !== "string") throw new TypeError("require expects a module's name");
  if (!required.has(name)) required.set(name, exportsOf(namespaceOf(name.toWellFormed())));
  return required.get(name);
}
