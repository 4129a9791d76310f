// JSON in which whole numbers stay exact, as they do in a script. Node.js 20 has neither `rawJSON` nor a reviver's `source`.

import { randomUUID } from "node:crypto";

/** Starts a string that stands for a bigint. Nothing from outside can guess it. */
const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;

/** Plain digits past `Number.MAX_SAFE_INTEGER` become a bigint. */
export function parse(json: string): unknown {
  if (!/\d{16}/.test(json)) return JSON.parse(json);
  const isLong = (token: string) => /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token));
  const marked = json.replace(STRING_OR_NUMBER, (token) => (isLong(token) ? `"${MARK}${token}"` : token));
  return JSON.parse(marked, (_, value: unknown) =>
    typeof value === "string" && value.startsWith(MARK) ? BigInt(value.slice(MARK.length)) : value,
  );
}

type Replacer = (this: Record<string, unknown>, key: string, value: unknown) => unknown;

/** A bigint is written as its digits. */
export function stringify(value: unknown, replacer: Replacer): string | undefined {
  let hasBigints = false;
  const json = JSON.stringify(value, function (this: Record<string, unknown>, key, member: unknown) {
    if (typeof member !== "bigint") return replacer.call(this, key, member);
    hasBigints = true;
    return `${MARK}${member}`;
  }) as string | undefined;
  return hasBigints ? json?.replace(MARKED, "$1") : json;
}

/** A copy that `JSON.stringify` takes, with each bigint as a string of its digits. */
export function withoutBigints(value: unknown): unknown {
  const json = JSON.stringify(value, (_, member: unknown) => (typeof member === "bigint" ? `${member}` : member));
  return json && JSON.parse(json);
}

/** A copy with numbers in place of bigints, or `undefined` if it has none or one would get other digits. */
export function withNumbers(value: unknown): unknown {
  let [hasBigints, isExact] = [false, true];
  const json = JSON.stringify(value, (_, member: unknown) => {
    if (typeof member !== "bigint") return member;
    hasBigints = true;
    isExact &&= `${Number(member)}` === `${member}`;
    return Number(member);
  });
  return hasBigints && isExact ? JSON.parse(json) : undefined;
}
