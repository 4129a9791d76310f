// `Intl.Locale`.

import { Reader, defined, describeAll, icu, keywordsOf, withKeywords } from "./options.js";

const KEYWORDS = { calendar: "ca", collation: "co", hourCycle: "hc", caseFirst: "kf", numberingSystem: "nu", firstDayOfWeek: "fw" };

/** @param {string} baseName */
function subtags(baseName) {
  const [, language, script, region, variants] = /^(\w+)(?:-([A-Z][a-z]{3}))?(?:-([A-Z]{2}|\d{3})\b)?(?:-(.+))?$/.exec(baseName) ?? [];
  return { language, script, region, variants };
}

export class Locale {
  /** @type {DescribedLocale} */
  #described;

  /**
   * @param {unknown} tag
   * @param {Options} [options]
   */
  constructor(tag, options = undefined) {
    [this.#described] = describeAll([tag]);
    if (options === undefined) return;
    const read = new Reader("Locale", options);
    const parts = Object.entries(subtags(this.baseName)).map(([name, value]) => read.text(name) ?? value);
    const asked = Object.fromEntries(Object.entries(KEYWORDS).map(([name, key]) => [key, read.text(name)]));
    const keywords = { ...keywordsOf(`${this}`), ...defined({ ...asked, kn: read.flag("numeric")?.toString() }) };
    [this.#described] = describeAll(withKeywords(parts.filter(Boolean).join("-"), keywords));
  }

  get baseName() {
    return this.#described.baseName;
  }

  /** @returns {boolean} */
  get numeric() {
    return keywordsOf(`${this}`).kn === "";
  }

  /** @returns {{ firstDay: number, weekend: number[] }} */
  get weekInfo() {
    return icu({ week: `${this}` });
  }

  getWeekInfo() {
    return this.weekInfo;
  }

  maximize() {
    return new Locale(icu({ locale: { maximal: `${this}` } }).tag);
  }

  minimize() {
    return new Locale(icu({ locale: { minimal: `${this}` } }).tag);
  }

  toString() {
    return this.#described.tag;
  }
}

for (const [name, key] of Object.entries({ language: "", script: "", region: "", variants: "", ...KEYWORDS })) {
  Object.defineProperty(Locale.prototype, name, {
    /** @this {Locale} */
    get() {
      return key ? keywordsOf(`${this}`)[key] : Reflect.get(subtags(this.baseName), name);
    },
    configurable: true,
  });
}
