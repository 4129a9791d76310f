// `RegExp.$1` and its kin. They cost every match a little, so only a cell that may read them gets them.

import { defineHidden } from "./define.js";

const { apply } = Reflect;

/** @type {{ groups: (string | undefined)[], index: number, input: string } | undefined} */
let last;

function lastMatch() {
  if (last) return last;
  throw new TypeError("RegExp's static match properties are not supported unless the cell's own source names them");
}

/** @type {Record<string, () => string>} */
const statics = {
  "input $_": () => lastMatch().input,
  "lastMatch $&": () => lastMatch().groups[0] ?? "",
  "lastParen $+": () => lastMatch().groups.slice(1).at(-1) ?? "",
  "leftContext $`": () => lastMatch().input.slice(0, lastMatch().index),
  "rightContext $'": () => lastMatch().input.slice(lastMatch().index + (lastMatch().groups[0] ?? "").length),
};
for (let group = 1; group <= 9; group++) statics[`$${group}`] = () => lastMatch().groups[group] ?? "";
for (const [names, get] of Object.entries(statics)) {
  for (const name of names.split(" ")) Object.defineProperty(RegExp, name, { get, set() {}, configurable: true });
}

export function trackMatches() {
  if (last) return;
  const { exec } = RegExp.prototype;
  last = { groups: [], index: 0, input: "" };
  defineHidden(RegExp.prototype, {
    /**
     * @this {RegExp}
     * @param {string} text
     */
    exec(text) {
      const match = apply(exec, this, [text]);
      if (match) last = { groups: [...match], index: match.index, input: match.input };
      return match;
    },
  });
}
