import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";

import { withNumbers } from "./json.js";

export type JsonSchema = Record<string, unknown>;

/** The call that a tool is carrying out. */
export interface Invocation {
  /** It is the same for every attempt at the call, so it can serve as an idempotency key. */
  invocationId: string;
  /** Aborted once nobody waits for the result. */
  signal: AbortSignal;
  approved: boolean;
}

// eslint-disable-next-line @typescript-eslint/no-explicit-any -- A JSON Schema gives no type, so the user names one.
export type Parsed<Schema> = Schema extends StandardSchemaV1 ? StandardSchemaV1.InferOutput<Schema> : any;

export interface Tool<Schema = unknown> {
  description?: string;
  /** A Standard Schema that can give its JSON Schema, as zod's do, or a JSON Schema. */
  inputSchema?: Schema;
  /** Tells the model what the tool returns. The result is not checked against it. */
  outputSchema?: StandardJSONSchemaV1 | JsonSchema;
  execute: (input: Parsed<Schema>, invocation: Invocation) => unknown;
  /** Whether a call pauses the script until it is approved. */
  ask?: boolean | ((input: Parsed<Schema>, invocation: Invocation) => boolean | PromiseLike<boolean>);
  readOnly?: boolean;
  destructive?: boolean;
}

export type Tools<Schemas = Record<string, unknown>> = { [Name in keyof Schemas]: Tool<Schemas[Name]> };

/** Gives `execute` the type of its input, for a tool that is defined apart from the call that takes it. */
export function tool<Schema>(definition: Tool<Schema>): Tool<Schema> {
  return definition;
}

export const isStandard = (schema: unknown): schema is StandardSchemaV1 & Partial<StandardJSONSchemaV1> =>
  "~standard" in Object(schema);

/** The text of a schema's JSON Schema, which is empty if there is no schema. */
export function schemaJson(schema: unknown, side: "input" | "output"): string {
  if (!isStandard(schema)) {
    if (Object.values(schema ?? {}).some(isStandard)) throw new TypeError("wrap the schema's fields in z.object()");
    return schema === undefined ? "" : JSON.stringify(schema);
  }
  const converter = schema["~standard"].jsonSchema;
  if (!converter) throw new TypeError("the schema cannot give its JSON Schema; use zod 4.2 or later, or a JSON Schema");
  // zod's option declares a Date, for one, as unknown, where it would otherwise throw.
  const libraryOptions = { unrepresentable: "any", override: dropFlaggedPatterns };
  return JSON.stringify(converter[side]({ target: "draft-2020-12", libraryOptions }));
}

interface ZodPart {
  zodSchema?: { _zod?: { def?: { checks?: { _zod?: { def?: { pattern?: RegExp } } }[] } } };
  jsonSchema?: JsonSchema;
}

/** A JSON Schema has no place for a flag such as `i`, and without it the host would refuse input that zod takes. */
function dropFlaggedPatterns({ zodSchema, jsonSchema }: ZodPart): void {
  const checks = zodSchema?._zod?.def?.checks ?? [];
  if (jsonSchema && checks.some((check) => /[ims]/.test(check._zod?.def?.pattern?.flags ?? ""))) {
    delete jsonSchema.pattern;
    delete jsonSchema.allOf;
  }
}

/** Applies a Standard Schema, with its defaults and refinements. The host has applied a JSON Schema already. */
export async function validate(schema: unknown, value: unknown, root: string): Promise<unknown> {
  if (!isStandard(schema)) return value;
  const checked = await schema["~standard"].validate(value);
  if (!checked.issues) return checked.value;
  // A schema that wants a number gets one, unless that would lose digits.
  const rounded = withNumbers(value);
  if (rounded !== undefined) return validate(schema, rounded, root);
  const faults = checked.issues.map(({ path = [], message }) => {
    const keys = path.map((step) => String(typeof step === "object" ? step.key : step));
    return `${[root, ...keys].join(".")}: ${message}`;
  });
  throw new TypeError(faults.join("; "));
}
