// What every `Intl` constructor does with its locales and options.

const { icu: nativeIcu, defaultLocale } = import.meta.host;
export const { stringify } = JSON;

/**
 * Asks ICU4X. The requests are listed in `engine/intl/mod.rs`.
 * @param {Options} request
 */
export const icu = (request) => nativeIcu(stringify(request));

/** @param {Part[]} parts */
export const join = (parts) => parts.map((part) => part.value).join("");

/**
 * @param {string} what
 * @returns {never}
 */
export function unsupported(what) {
  throw new RangeError(`${what} is not supported by this host's Intl`);
}

/**
 * The members of an object that are not undefined.
 * @param {Options} options
 * @returns {Options}
 */
export const defined = (options) => Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined));

/** Reads and checks the options of one constructor. */
export class Reader {
  /**
   * @param {string} owner
   * @param {Options} [options]
   */
  constructor(owner, options = {}) {
    if (options === null) throw new TypeError(`Intl.${owner} called on null or undefined`);
    this.owner = owner;
    /** @type {Options} */
    this.options = options;
    this.choice("localeMatcher", "lookup|best fit");
  }

  /**
   * @param {string} name
   * @param {string} choices Separated by "|".
   */
  choice(name, choices) {
    const value = this.text(name);
    if (value === undefined || choices.split("|").includes(value)) return value;
    throw new RangeError(`Value ${value} out of range for Intl.${this.owner} options property ${name}`);
  }

  /**
   * As `choice`, with the first choice as the default.
   * @param {string} name
   * @param {string} choices
   */
  choiceOrFirst(name, choices) {
    return this.choice(name, choices) ?? choices.split("|")[0];
  }

  /**
   * @param {string} name
   * @returns {string | undefined}
   */
  text(name) {
    const value = this.options[name];
    return value === undefined ? undefined : `${value}`;
  }

  /** @param {string} name */
  flag(name) {
    const value = this.options[name];
    return value === undefined ? undefined : Boolean(value);
  }

  /**
   * @param {string} name
   * @param {number} least
   * @param {number} most
   */
  whole(name, least, most) {
    const value = this.options[name];
    if (value === undefined) return undefined;
    if (!(+value >= least && +value <= most)) throw new RangeError(`${name} value is out of range.`);
    return Math.floor(value);
  }
}

/**
 * @param {Locales} locales
 * @returns {DescribedLocale[]}
 */
export function describeAll(locales = []) {
  const isOne = typeof locales === "string" || Object(locales)[Symbol.toStringTag] === "Intl.Locale";
  const tags = isOne ? [locales] : Array.from(/** @type {ArrayLike<unknown>} */ (locales));
  const described = tags.map((tag) => {
    if (typeof tag !== "string" && Object(tag) !== tag) throw new TypeError("Language ID should be string or object.");
    // "default" is a well-formed language that nobody speaks, and a common way to ask for the default.
    if (/^[a-z]{5,8}$/i.test(`${tag}`)) return { tag: `${tag}`.toLowerCase(), baseName: `${tag}`.toLowerCase(), hasData: false };
    return icu({ locale: { canonical: `${tag}` } });
  });
  return [...new Map(described.map((locale) => [locale.tag, locale])).values()];
}

/**
 * The `-u-` keywords of a tag.
 * @param {string} tag
 * @returns {Record<string, string | undefined>}
 */
export function keywordsOf(tag) {
  const extension = /-u((?:-\w{2,})+)/.exec(tag.split("-x-")[0])?.[1] ?? "";
  return Object.fromEntries([...extension.matchAll(/-(\w\w)\b((?:-\w{3,})*)/g)].map(([, key, value]) => [key, value.slice(1)]));
}

/**
 * @param {string} baseName
 * @param {Record<string, string | undefined>} keywords
 */
export function withKeywords(baseName, keywords) {
  const pairs = Object.entries(defined(keywords)).sort().map(([key, value]) => (value ? `${key}-${value}` : key));
  return pairs.length ? `${baseName}-u-${pairs.join("-")}` : baseName;
}

/**
 * Picks the first locale that has data.
 * @param {Locales} locales
 * @param {Record<string, string | undefined>} overrides The keywords that matter, and what the options make of them.
 * @returns The tag to report, the tag to give ICU4X, and the keywords in force.
 */
export function resolveLocale(locales, overrides = {}) {
  const { tag, baseName } = describeAll(locales).find((locale) => locale.hasData) ?? { tag: "", baseName: defaultLocale };
  const asked = keywordsOf(tag);
  const keys = Object.keys(overrides);
  const keywords = Object.fromEntries(keys.map((key) => [key, overrides[key] ?? asked[key]]));
  const kept = Object.fromEntries(keys.map((key) => [key, keywords[key] === asked[key] ? asked[key] : undefined]));
  return { shown: withKeywords(baseName, kept), locale: withKeywords(baseName, keywords), keywords };
}

/**
 * Remembers the formatter that a `toLocale*` method made last, since a loop asks for the same one.
 * @template T
 * @param {(locales: Locales, options: Options | undefined, kind: string) => T} make
 * @returns {(locales: Locales, options: Options | undefined, kind?: string) => T}
 */
export function remembering(make) {
  /** @type {{ locales: Locales, kind: string, json: string | undefined, made: T } | undefined} */
  let last;
  return (locales, options, kind = "") => {
    const isPlain = options === undefined || (options !== null && Object.getPrototypeOf(options) === Object.prototype);
    if (!isPlain || typeof locales === "object") return make(locales, options, kind);
    const json = options === undefined ? undefined : stringify(options);
    if (!last || last.locales !== locales || last.kind !== kind || last.json !== json) {
      last = { locales, kind, json, made: make(locales, options, kind) };
    }
    return last.made;
  };
}
