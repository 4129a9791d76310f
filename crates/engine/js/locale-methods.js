// `Intl` and the built-in methods that stand on it. Each loads its part on first use.

import { defineHidden, defineLazyGlobal, load } from "./define.js";

const { apply } = Reflect;

defineLazyGlobal("Intl", () => load("intl/index.js").intl);

for (const { prototype } of [Number, BigInt]) {
  const { valueOf } = prototype;
  defineHidden(prototype, {
    /** @param {[Locales?, Options?]} settings */
    toLocaleString(...settings) {
      return load("intl/numbers.js").toLocaleString(apply(valueOf, this, []), ...settings);
    },
  });
}

const { getTime } = Date.prototype;
for (const [name, fields] of Object.entries({ toLocaleString: "all", toLocaleDateString: "date", toLocaleTimeString: "time" })) {
  defineHidden(Date.prototype, {
    /** @param {[Locales?, Options?]} settings */
    [name](...settings) {
      return load("intl/dates.js").toLocaleString(apply(getTime, this, []), fields, ...settings);
    },
  });
}

for (const prototype of [Array.prototype, Object.getPrototypeOf(Uint8Array.prototype)]) {
  defineHidden(prototype, {
    /**
     * @this {ArrayLike<{ toLocaleString(...settings: unknown[]): string } | null>}
     * @param {unknown[]} settings
     */
    toLocaleString(...settings) {
      return Array.from(this, (item) => item?.toLocaleString(...settings)).join();
    },
  });
}

/** @type {LazyModules["intl/text.js"] | undefined} */
let text;

defineHidden(String.prototype, {
  /**
   * @param {unknown} that
   * @param {Locales} [locales]
   * @param {Options} [options]
   */
  localeCompare(that, locales = undefined, options = undefined) {
    return (text ??= load("intl/text.js")).localeCompare(`${this}`, `${that}`, locales, options);
  },
  /** @param {Locales} [locales] */
  toLocaleLowerCase(locales = undefined) {
    return load("intl/text.js").changeCase(`${this}`, locales, false);
  },
  /** @param {Locales} [locales] */
  toLocaleUpperCase(locales = undefined) {
    return load("intl/text.js").changeCase(`${this}`, locales, true);
  },
});
