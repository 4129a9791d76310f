// Messages as plain objects: enums become lower-case words, times Dates, and `xJson` a parsed `x`.

import type { DescEnum, DescField, DescMessage, Message } from "@bufbuild/protobuf";

import { parseLeniently } from "./result.js";

type PlainValue<Value> = Value extends (infer Item)[]
  ? PlainValue<Item>[]
  : Value extends { seconds: bigint; nanos: number }
    ? Date
    : Value extends Message
      ? Plain<Value>
      : Value extends bigint
        ? number
        : // Of the messages that are converted, only enums are small numbers.
          Value extends number
          ? string
          : Value;

export type Plain<M> = {
  [
    Key in keyof M as Key extends `$${string}` ? never : Key extends `${infer Name}Json` ? Name : Key
  ]: Key extends `${string}Json` ? unknown : PlainValue<M[Key]>;
};

export function plain<M extends Message>(schema: DescMessage, message: M): Plain<M> {
  const entries = schema.fields.map((field) => {
    const value = message[field.localName as keyof M] as unknown;
    if (field.localName.endsWith("Json")) return [field.localName.slice(0, -4), parseLeniently(value as string)];
    return [
      field.localName,
      Array.isArray(value) ? value.map((each) => plainValue(field, each)) : plainValue(field, value),
    ];
  });
  return Object.fromEntries(entries) as Plain<M>;
}

function plainValue(field: DescField, value: unknown): unknown {
  if (field.enum) return field.enum.value[value as number]?.localName.toLowerCase() ?? "unknown";
  if (!field.message || !value) return typeof value === "bigint" ? Number(value) : value;
  if (field.message.name !== "Timestamp") return plain(field.message, value as Message);
  const { seconds, nanos } = value as { seconds: bigint; nanos: number };
  return new Date(Number(seconds) * 1000 + nanos / 1e6);
}

/** The number of the value that `plain` would turn into this word. */
export function enumOf(schema: DescEnum, word?: string): number {
  const value = schema.values.find(({ localName }) => localName.toLowerCase() === (word ?? "unspecified"));
  if (!value) throw new TypeError(`"${word}" is not a value of ${schema.name}`);
  return value.number;
}
