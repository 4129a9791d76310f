// What the host watches in a script, in order to write its notes.

import { defineHidden } from "./define.js";

const { noteRace, noteReadAsMcp } = import.meta.host;
const { apply, defineProperty } = Reflect;

/** Lets the host tell a timer that has lost a race from one whose work was dropped. */
export function watchRaces() {
  const { race, any } = Promise;
  defineHidden(Promise, {
    /** @param {Iterable<unknown>} runners */
    race(runners) {
      noteRace();
      return apply(race, this, [runners]);
    },
    /** @param {Iterable<unknown>} runners */
    any(runners) {
      noteRace();
      return apply(any, this, [runners]);
    },
  });
}

/** @type {WeakSet<object> | undefined} */
let plainResults;

/**
 * Lets the host tell when the script takes this value for an MCP result.
 * @param {unknown} result
 */
export function watchPlainResult(result) {
  if (!plainResults) {
    plainResults = new WeakSet();
    defineProperty(Object.prototype, "structuredContent", {
      configurable: true,
      get() {
        if (typeof this !== "object" || plainResults?.has(/** @type {object} */ (this))) noteReadAsMcp();
        return undefined;
      },
      set(value) {
        defineProperty(this, "structuredContent", { value, writable: true, enumerable: true, configurable: true });
      },
    });
  }
  if (typeof result === "object" && result !== null) plainResults.add(result);
}
