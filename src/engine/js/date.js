// Puts `Date` on the host's clock.

import { defineHidden } from "./define.js";

const { now } = import.meta.host;
const { construct } = Reflect;
const NativeDate = globalThis.Date;

/**
 * @param {unknown[]} parts
 * @returns {object | string}
 */
function Date(...parts) {
  if (new.target === undefined) return new NativeDate(now()).toString();
  return construct(NativeDate, parts.length === 0 ? [now()] : parts, new.target);
}

Object.defineProperties(Date, { prototype: { value: NativeDate.prototype, writable: false }, length: { value: 7 } });
defineHidden(Date, { now, parse: NativeDate.parse, UTC: NativeDate.UTC });
defineHidden(NativeDate.prototype, { constructor: Date });
defineHidden(globalThis, { Date });
