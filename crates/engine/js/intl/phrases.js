// `Intl.PluralRules`, `Intl.ListFormat` and `Intl.RelativeTimeFormat`.

import { exact, numberingSystem, plainDigits, readDigits } from "./numbers.js";
import { Reader, icu, join, resolveLocale, unsupported } from "./options.js";

const WIDTHS = "long|short|narrow";

export class PluralRules {
  #head;
  #rounding;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    const read = new Reader("PluralRules", options);
    const notation = read.choiceOrFirst("notation", "standard|scientific|engineering|compact");
    if (notation !== "standard") unsupported("a notation for plural rules");
    const { counts, rounding } = readDigits(read, [0, 3]);
    this.#head = { locale: resolveLocale(locales).shown, type: read.choiceOrFirst("type", "cardinal|ordinal"), notation, ...counts };
    this.#rounding = rounding;
  }

  /** @param {number} value */
  select(value) {
    return Number.isFinite(+value) ? icu({ plural: [{ ...this.#head, ...this.#rounding }, exact(+value)] }) : "other";
  }

  selectRange() {
    unsupported("selectRange");
  }

  resolvedOptions() {
    return { ...this.#head, pluralCategories: icu({ pluralCategories: { ...this.#head, ...this.#rounding } }), ...this.#rounding };
  }
}

export class ListFormat {
  #resolved;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    const read = new Reader("ListFormat", options);
    const type = read.choiceOrFirst("type", "conjunction|disjunction|unit");
    this.#resolved = { locale: resolveLocale(locales).shown, type, style: read.choiceOrFirst("style", WIDTHS) };
  }

  /** @param {Iterable<unknown>} [list] */
  format(list) {
    return join(this.formatToParts(list));
  }

  /**
   * @param {Iterable<unknown>} [list]
   * @returns {Part[]}
   */
  formatToParts(list = []) {
    const items = [...list].map((item) => {
      if (typeof item !== "string") throw new TypeError(`Iterable yielded ${String(item)} which is not a string`);
      return item.toWellFormed();
    });
    return icu({ list: [this.#resolved, items] });
  }

  resolvedOptions() {
    return { ...this.#resolved };
  }
}

export class RelativeTimeFormat {
  #resolved;
  #request;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    const read = new Reader("RelativeTimeFormat", options);
    const { shown, locale, keywords } = resolveLocale(locales, { nu: read.text("numberingSystem") });
    const choices = { style: read.choiceOrFirst("style", WIDTHS), numeric: read.choiceOrFirst("numeric", "always|auto") };
    this.#resolved = { locale: shown, ...choices, numberingSystem: numberingSystem(locale, keywords.nu) };
    this.#request = { locale, ...choices, ...plainDigits, roundingMode: "halfEven" };
  }

  /**
   * @param {number} value
   * @param {string} unit
   */
  format(value, unit) {
    return join(this.formatToParts(value, unit));
  }

  /**
   * @param {number} value
   * @param {string} unit
   * @returns {Part[]}
   */
  formatToParts(value, unit) {
    if (!Number.isFinite(+value)) throw new RangeError(`Invalid argument ${value} for Intl.RelativeTimeFormat.prototype.format()`);
    /** @type {Part[]} */
    const parts = icu({ relativeTime: [this.#request, exact(+value), `${unit}`] });
    return parts.map((part) => (part.type === "literal" ? part : { ...part, unit: `${unit}`.replace(/s$/, "") }));
  }

  resolvedOptions() {
    return { ...this.#resolved };
  }
}
