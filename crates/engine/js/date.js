// Puts `Date` on the host's clock, and gives it V8's parser and zone names.

import { defineHidden, load } from "./define.js";

const { now, parseDate } = import.meta.host;
const { apply, construct } = Reflect;
const NativeDate = globalThis.Date;
const { parse: nativeParse, UTC } = NativeDate;
const { getTime, toISOString, toString, toTimeString } = NativeDate.prototype;

/** The calendar repeats after this long, which gets a year past the special meaning of 0 to 99. */
const FOUR_CENTURIES_MS = 146097 * 86400000;

/** @param {unknown} text */
function parse(text) {
  const fields = parseDate(`${text}`);
  if (!fields) return NaN;
  const [year, month, day, millis, offsetMinutes] = fields;
  const cycles = year >= 0 && year < 100 ? 1 : 0;
  const shifted = millis - (offsetMinutes ?? 0) * 60000;
  const time = UTC(year + 400 * cycles, month - 1, day, 0, 0, 0, shifted) - cycles * FOUR_CENTURIES_MS;
  if (offsetMinutes !== undefined || time !== time) return time;
  // Without its "Z", an ISO string is read as local time.
  return nativeParse(apply(toISOString, new NativeDate(time), []).slice(0, -1));
}

/**
 * @param {unknown[]} parts
 * @returns {object | string}
 */
function Date(...parts) {
  if (new.target === undefined) return new NativeDate(now()).toString();
  if (parts.length === 0) parts = [now()];
  else if (parts.length === 1 && typeof parts[0] === "string") parts = [parse(parts[0])];
  return construct(NativeDate, parts, new.target);
}

/**
 * @param {() => string} print
 * @param {globalThis.Date} date
 */
function withZoneName(print, date) {
  const [text, time] = [apply(print, date, []), apply(getTime, date, [])];
  return time === time ? `${text} (${load("intl/dates.js").zoneName(time)})` : text;
}

Object.defineProperties(Date, { prototype: { value: NativeDate.prototype, writable: false }, length: { value: 7 } });
defineHidden(Date, { now, parse, UTC });
defineHidden(NativeDate.prototype, {
  constructor: Date,
  /** @this {globalThis.Date} */
  toString() {
    return withZoneName(toString, this);
  },
  /** @this {globalThis.Date} */
  toTimeString() {
    return withZoneName(toTimeString, this);
  },
});
defineHidden(globalThis, { Date });
