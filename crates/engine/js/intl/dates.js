// `Intl.DateTimeFormat`.

import { numberingSystem } from "./numbers.js";
import { Reader, defined, icu, join, remembering, resolveLocale, unsupported } from "./options.js";

const { now } = import.meta.host;
/** @type {string | null} */
const defaultZone = icu({ defaultZone: null });

const [NAMED, NUMERIC, STYLES] = ["narrow|short|long", "2-digit|numeric", "full|long|medium|short"];
const DATE_FIELDS = { weekday: NAMED, era: NAMED, year: NUMERIC, month: `${NUMERIC}|${NAMED}`, day: NUMERIC };
const TIME_FIELDS = { dayPeriod: NAMED, hour: NUMERIC, minute: NUMERIC, second: NUMERIC };
const ZONE_NAMES = "short|long|shortOffset|longOffset|shortGeneric|longGeneric";
/** @type {Record<string, string>} */
const HOUR_CYCLES = { K: "h11", h: "h12", H: "h23", k: "h24" };
const LAST_TIME = 8.64e15;

/** @param {string | undefined} name */
function resolveZone(name) {
  if (name === undefined) return defaultZone ?? unsupported("a default time zone without an IANA name");
  const offset = /^([+-](?:[01]\d|2[0-3])):?([0-5]\d)?$/.exec(name);
  const zone = offset ? `${offset[1]}:${offset[2] ?? "00"}` : icu({ zone: name });
  if (zone === null) throw new RangeError(`Invalid time zone specified: ${name}`);
  return zone;
}

/**
 * The fields to show, with the defaults of the method that asks.
 * @param {Reader} read
 * @param {string} method "date", "time" or "all" for a `toLocale*String`, else empty.
 */
function readFields(read, method) {
  const choices = Object.entries({ ...DATE_FIELDS, ...TIME_FIELDS }).map(([name, forms]) => [name, read.choice(name, forms)]);
  /** @type {Options} */
  const fields = Object.fromEntries(choices);
  fields.fractionalSecondDigits = read.whole("fractionalSecondDigits", 1, 3);
  fields.timeZoneName = read.choice("timeZoneName", ZONE_NAMES);
  const styles = { dateStyle: read.choice("dateStyle", STYLES), timeStyle: read.choice("timeStyle", STYLES) };
  if (styles.dateStyle ?? styles.timeStyle) {
    const [clash] = Object.keys(defined(fields));
    if (clash) throw new TypeError(`Can't set option ${clash} when ${styles.dateStyle ? "dateStyle" : "timeStyle"} is used`);
    if (method === "date" && styles.timeStyle) throw new TypeError("Invalid option : timeStyle");
    if (method === "time" && styles.dateStyle) throw new TypeError("Invalid option : dateStyle");
    return styles;
  }
  if (fields.dayPeriod) unsupported("dayPeriod");
  const hasDate = method !== "time" && (fields.weekday ?? fields.year ?? fields.month ?? fields.day);
  const hasTime = method !== "date" && (fields.hour ?? fields.minute ?? fields.second ?? fields.fractionalSecondDigits);
  if (!hasDate && !hasTime) {
    if (method !== "time") fields.year = fields.month = fields.day = "numeric";
    if (method === "time" || method === "all") fields.hour = fields.minute = fields.second = "numeric";
  }
  return fields;
}

/**
 * @param {Locales} locales
 * @param {Options | undefined} options
 * @param {string} method
 */
function resolve(locales, options, method) {
  const read = new Reader("DateTimeFormat", options);
  const overrides = { ca: read.text("calendar"), nu: read.text("numberingSystem"), hc: read.choice("hourCycle", "h11|h12|h23|h24") };
  const { shown, locale, keywords } = resolveLocale(locales, overrides);
  const calendar = keywords.ca ?? { th: "buddhist", fa: "persian", ps: "persian" }[locale.split("-")[0]] ?? "gregory";
  if (calendar !== "gregory") unsupported(`the calendar ${calendar}`);
  const hour12 = read.flag("hour12");
  const hourCycle = hour12 === undefined ? keywords.hc : hour12 ? (locale.startsWith("ja") ? "h11" : "h12") : "h23";
  const [timeZone, fields] = [resolveZone(read.text("timeZone")), readFields(read, method)];
  const head = { locale: shown, calendar, numberingSystem: numberingSystem(locale, keywords.nu), timeZone };
  return { head, fields, request: { locale: locale.replace("-hc-h24", "-hc-h23"), timeZone, hourCycle, ...fields } };
}

export class DateTimeFormat {
  #settings;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    this.#settings = resolve(locales, options, "");
  }

  get format() {
    return (/** @type {Date | number | undefined} */ date) => join(this.formatToParts(date));
  }

  /**
   * @param {Date | number} [date]
   * @returns {Part[]}
   */
  formatToParts(date = now()) {
    const time = Math.trunc(+date);
    if (!(Math.abs(time) <= LAST_TIME)) throw new RangeError("Invalid time value");
    return icu({ date: [this.#settings.request, time] });
  }

  formatRange() {
    unsupported("formatRange");
  }

  resolvedOptions() {
    const { head, request } = this.#settings;
    /** @type {Options} */
    const fields = { ...this.#settings.fields };
    const pattern = icu({ datePattern: request }).replace(/'[^']*'/g, "");
    const runs = { month: /(?<![ML])[ML]{1,2}(?![ML])/, day: /d+/, hour: /[hHkK]+/, minute: /m+/, second: /s+/ };
    for (const [name, run] of Object.entries(runs)) {
      const width = run.exec(pattern)?.[0].length;
      if (fields[name] && width) fields[name] = width === 2 ? "2-digit" : "numeric";
    }
    const hourCycle = HOUR_CYCLES[/[hHkK]/.exec(pattern)?.[0] ?? ""];
    return defined({ ...head, hourCycle, hour12: hourCycle && hourCycle < "h23", ...fields });
  }
}

const settings = remembering(resolve);

/**
 * @param {number} time
 * @param {string} method
 * @param {Locales} [locales]
 * @param {Options} [options]
 */
export function toLocaleString(time, method, locales, options) {
  if (time !== time) return "Invalid Date";
  return join(icu({ date: [settings(isProbe(locales) ? "en-US" : locales, options, method).request, time] }));
}

/**
 * The polyfills for Temporal look for a bug in this calendar as they load, and only compare the text with the right one.
 * @param {Locales} [locales]
 */
const isProbe = (locales) => locales === "en-US-u-ca-indian" && `${new Error().stack}`.includes("(module:");

/**
 * The long name of the machine's zone at a time.
 * @param {number} time
 */
export function zoneName(time) {
  const minutes = -new Date(time).getTimezoneOffset();
  const offset = (minutes < 0 ? "-" : "+") + new Date(Math.abs(minutes) * 60000).toISOString().slice(11, 16);
  return join(icu({ date: [{ locale: resolveLocale([]).locale, timeZone: defaultZone ?? offset, timeZoneName: "long" }, time] }));
}
