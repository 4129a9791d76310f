// The `Intl` object.

import { defineHidden } from "../define.js";
import { DateTimeFormat } from "./dates.js";
import { Locale } from "./locale.js";
import { NumberFormat } from "./numbers.js";
import { describeAll, icu, unsupported } from "./options.js";
import { ListFormat, PluralRules, RelativeTimeFormat } from "./phrases.js";
import { Collator, Segmenter } from "./text.js";

/**
 * @param {object} target
 * @param {string} value
 */
const tag = (target, value) => Object.defineProperty(target, Symbol.toStringTag, { value, configurable: true });

export const intl = tag({}, "Intl");

/** @param {Locales} locales */
const supportedLocalesOf = (locales) => describeAll(locales).flatMap((locale) => (locale.hasData ? [locale.tag] : []));

const classes = { Collator, DateTimeFormat, NumberFormat, ListFormat, PluralRules, RelativeTimeFormat, Segmenter, Locale };
for (const [name, constructor] of Object.entries(classes)) {
  tag(constructor.prototype, `Intl.${name}`);
  if (constructor !== Locale) defineHidden(constructor, { supportedLocalesOf });
  // The three oldest may be called without `new`.
  const isCallable = [Collator, DateTimeFormat, NumberFormat].some((old) => old === constructor);
  /** @type {ProxyHandler<typeof constructor>} */
  const constructing = { apply: (target, _, settings) => Reflect.construct(target, settings) };
  const exposed = isCallable ? new Proxy(constructor, constructing) : constructor;
  defineHidden(constructor.prototype, { constructor: exposed });
  defineHidden(intl, { [name]: exposed });
}

defineHidden(intl, {
  /** @param {Locales} locales */
  getCanonicalLocales: (locales) => describeAll(locales).map((locale) => locale.tag),
  /** @param {string} key */
  supportedValuesOf: (key) => (key === "timeZone" ? icu({ zones: null }) : unsupported(`supportedValuesOf("${key}")`)),
});
