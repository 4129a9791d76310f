// `Intl.Collator`, `Intl.Segmenter` and case.

import { Reader, describeAll, remembering, resolveLocale, stringify, unsupported } from "./options.js";

const host = import.meta.host;

/**
 * @param {Locales} locales
 * @param {Options | undefined} options
 */
function resolveCollator(locales, options) {
  const read = new Reader("Collator", options);
  const usage = read.choiceOrFirst("usage", "sort|search");
  const overrides = { co: read.text("collation"), kn: read.flag("numeric")?.toString(), kf: read.choice("caseFirst", "upper|lower|false") };
  const { shown, locale, keywords } = resolveLocale(locales, overrides);
  // German is the one language whose search order differs from its sort order in more than Arabic and Korean details.
  if (usage === "search" && locale.startsWith("de")) unsupported("German search collation");
  const resolved = {
    locale: shown,
    usage,
    sensitivity: read.choiceOrFirst("sensitivity", "variant|base|accent|case"),
    ignorePunctuation: read.flag("ignorePunctuation") ?? locale.startsWith("th"),
    collation: keywords.co ?? "default",
    numeric: keywords.kn === "" || keywords.kn === "true",
    caseFirst: keywords.kf ?? (locale.startsWith("da") ? "upper" : "false"),
  };
  return { resolved, request: stringify({ ...resolved, locale }) };
}

/** @type {string | undefined} */
let selected;

/** @type {(request: string, left: string, right: string) => number} */
function compare(request, left, right) {
  if (request !== selected) {
    host.selectCollator(request);
    selected = request;
  }
  return host.compare(left, right);
}

export class Collator {
  #settings;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    this.#settings = resolveCollator(locales, options);
  }

  get compare() {
    const { request } = this.#settings;
    return (/** @type {unknown} */ left, /** @type {unknown} */ right) => compare(request, `${left}`, `${right}`);
  }

  resolvedOptions() {
    return { ...this.#settings.resolved };
  }
}

const collator = remembering(resolveCollator);
const plainCollation = resolveCollator(undefined, undefined).request;

/**
 * @param {string} left
 * @param {string} right
 * @param {Locales} locales
 * @param {Options | undefined} options
 */
export function localeCompare(left, right, locales, options) {
  const isPlain = locales === undefined && options === undefined;
  return compare(isPlain ? plainCollation : collator(locales, options).request, left, right);
}

/**
 * @param {string} text
 * @param {Locales} locales
 * @param {boolean} upper
 */
export function changeCase(text, locales, upper) {
  const tag = describeAll(locales)[0]?.baseName ?? host.defaultLocale;
  if (/^(az|el|hy|lt|tr)\b/.test(tag)) return host.changeCase(text, tag, upper);
  return upper ? text.toUpperCase() : text.toLowerCase();
}

export class Segmenter {
  #resolved;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    const granularity = new Reader("Segmenter", options).choiceOrFirst("granularity", "grapheme|word|sentence");
    this.#resolved = { locale: resolveLocale(locales).shown, granularity };
  }

  /** @param {unknown} text */
  segment(text) {
    const [input, { granularity }] = [`${text}`, this.#resolved];
    const ends = host.segment(input, granularity);
    /** @param {number} at */
    const nth = (at) => {
      const index = Math.abs(ends[at - 1] ?? 0);
      const found = { segment: input.slice(index, Math.abs(ends[at])), index, input };
      return granularity === "word" ? { ...found, isWordLike: ends[at] < 0 } : found;
    };
    return Object.create({
      containing(position = 0) {
        const at = ends.findIndex((end) => Math.abs(end) > position);
        return at < 0 || position < 0 ? undefined : nth(at);
      },
      [Symbol.iterator]: () => ends.keys().map(nth),
    });
  }

  resolvedOptions() {
    return { ...this.#resolved };
  }
}
