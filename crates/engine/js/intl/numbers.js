// `Intl.NumberFormat`.

import { Reader, defined, icu, join, remembering, resolveLocale, stringify, unsupported } from "./options.js";

const { formatNumber, madeOfNaN } = import.meta.host;

const ROUNDING_MODES = "halfExpand|ceil|floor|expand|trunc|halfCeil|halfFloor|halfTrunc|halfEven";
/** The first digit of each numbering system that some locale has as its own. */
const ZEROS = { latn: "0", arab: "٠", arabext: "۰", beng: "০", deva: "०", mymr: "၀" };

/**
 * The options on digits, as ECMA-402 settles them.
 * @param {Reader} read
 * @param {[number, number]} fractionDefaults
 */
export function readDigits(read, [leastDefault, mostDefault], isCompact = false) {
  const minimumIntegerDigits = read.whole("minimumIntegerDigits", 1, 21) ?? 1;
  const [least, most] = ["minimum", "maximum"].map((end) => read.whole(`${end}FractionDigits`, 0, 100));
  const [fewest, fullest] = ["minimum", "maximum"].map((end) => read.whole(`${end}SignificantDigits`, 1, 21));
  if ((read.whole("roundingIncrement", 1, 5000) ?? 1) !== 1) unsupported("roundingIncrement");
  let roundingPriority = read.choiceOrFirst("roundingPriority", "auto|morePrecision|lessPrecision");

  const fraction = [least ?? Math.min(leastDefault, most ?? 100), most ?? Math.max(mostDefault, least ?? 0)];
  const significant = [fewest ?? 1, fullest ?? 21];
  if (fraction[0] > fraction[1]) throw new RangeError("maximumFractionDigits value is out of range.");
  if (significant[0] > significant[1]) throw new RangeError("maximumSignificantDigits value is out of range.");
  const hasSignificant = (fewest ?? fullest) !== undefined;
  if (isCompact && roundingPriority === "auto" && !hasSignificant && (least ?? most) === undefined) {
    [fraction[0], fraction[1], significant[1], roundingPriority] = [0, 0, 2, "morePrecision"];
  }
  const usesBoth = roundingPriority !== "auto";
  return {
    counts: {
      minimumIntegerDigits,
      ...((usesBoth || !hasSignificant) && { minimumFractionDigits: fraction[0], maximumFractionDigits: fraction[1] }),
      ...((usesBoth || hasSignificant) && { minimumSignificantDigits: significant[0], maximumSignificantDigits: significant[1] }),
    },
    rounding: {
      roundingIncrement: 1,
      roundingMode: read.choiceOrFirst("roundingMode", ROUNDING_MODES),
      roundingPriority,
      trailingZeroDisplay: read.choiceOrFirst("trailingZeroDisplay", "auto|stripIfInteger"),
    },
  };
}

/** @param {Reader} read */
function readStyle(read) {
  const style = read.choiceOrFirst("style", "decimal|percent|currency|unit");
  const [currency, unit] = [read.text("currency"), read.text("unit")];
  if (currency !== undefined && !/^[a-z]{3}$/i.test(currency)) throw new RangeError(`Invalid currency code : ${currency}`);
  if (style === "unit") {
    if (unit === undefined) throw new TypeError("Invalid unit argument for Intl.NumberFormat ''");
    return { style, unit, unitDisplay: read.choiceOrFirst("unitDisplay", "short|narrow|long") };
  }
  if (style !== "currency") return { style };
  if (currency === undefined) throw new TypeError("Currency code is required with currency style.");
  return {
    style,
    currency: currency.toUpperCase(),
    currencyDisplay: read.choiceOrFirst("currencyDisplay", "symbol|code|narrowSymbol|name"),
    currencySign: read.choiceOrFirst("currencySign", "standard|accounting"),
  };
}

/**
 * @param {Reader} read
 * @param {string} fallback
 */
function readGrouping(read, fallback) {
  const { useGrouping = fallback } = read.options;
  if (typeof useGrouping !== "string" || !useGrouping) return useGrouping ? "always" : false;
  return (read.choice("useGrouping", "auto|always|min2|true|false") ?? fallback).replace(/true|false/, fallback);
}

/**
 * Keeps every digit of a bigint or a numeric string.
 * @param {unknown} value
 */
export function exact(value) {
  if (typeof value === "bigint" || (typeof value === "string" && /^-?\d+(\.\d+)?$/.test(value))) return `${value}`;
  const number = +(/** @type {number} */ (value));
  return Object.is(number, -0) ? "-0" : `${number}`;
}

/**
 * The numbering system that ICU4X really uses for a locale, which must be the one that was asked for.
 * @param {string} locale
 * @param {string | undefined} asked
 */
export function numberingSystem(locale, asked) {
  const plain = { style: "decimal", notation: "standard", useGrouping: false, signDisplay: "auto" };
  const zero = join(icu({ number: [{ ...plain, ...plainDigits, locale }, "0"] }));
  const system = Object.entries(ZEROS).find(([, digit]) => digit === zero)?.[0] ?? asked;
  return asked === undefined || system === asked ? system : unsupported(`the numbering system ${asked}`);
}

const { counts, rounding } = readDigits(new Reader("NumberFormat"), [0, 3]);
export const plainDigits = { ...counts, ...rounding };

export class NumberFormat {
  #resolved;
  #request;
  #format;

  /**
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  constructor(locales = undefined, options = undefined) {
    const read = new Reader("NumberFormat", options);
    const { shown, locale, keywords } = resolveLocale(locales, { nu: read.text("numberingSystem") });
    const style = readStyle(read);
    const notation = read.choiceOrFirst("notation", "standard|scientific|engineering|compact");
    const isCompact = notation === "compact";
    const cents = style.currency && notation === "standard" ? icu({ currencyDigits: style.currency }) : undefined;
    const { counts, rounding } = readDigits(read, [cents ?? 0, cents ?? (style.style === "percent" ? 0 : 3)], isCompact);
    this.#resolved = defined({
      locale: shown,
      numberingSystem: numberingSystem(locale, keywords.nu),
      ...style,
      ...counts,
      useGrouping: readGrouping(read, isCompact ? "min2" : "auto"),
      notation,
      compactDisplay: isCompact ? read.choiceOrFirst("compactDisplay", "short|long") : undefined,
      signDisplay: read.choiceOrFirst("signDisplay", "auto|never|always|exceptZero|negative"),
      ...rounding,
    });
    this.#request = { ...this.#resolved, locale };
    const json = stringify(this.#request);
    this.#format = (/** @type {unknown} */ value) => {
      const digits = exact(value);
      const text = formatNumber(json, digits);
      return digits === "NaN" ? madeOfNaN(text) : text;
    };
  }

  get format() {
    return this.#format;
  }

  /**
   * @param {unknown} value
   * @returns {Part[]}
   */
  formatToParts(value) {
    return icu({ number: [this.#request, exact(value)] });
  }

  formatRange() {
    unsupported("formatRange");
  }

  resolvedOptions() {
    return { ...this.#resolved };
  }
}

const formatter = remembering((locales, options) => new NumberFormat(locales, options));

/**
 * @param {number | bigint} value
 * @param {Locales} [locales]
 * @param {Options} [options]
 */
export const toLocaleString = (value, locales, options) => formatter(locales, options).format(value);
