// Tools as the host takes them, and how a call of one is carried out.

import { inspect } from "node:util";

import type { MessageInitShape } from "@bufbuild/protobuf";

import { Declined, ForTheProgram, ToolError } from "./errors.js";
import { CallStatus, type ToolCall, type ToolSchema } from "./generated/cellhost/v1/cell_service_pb.js";
import { parse, stringify } from "./json.js";
import { checkNames } from "./options.js";
import { schemaJson, validate, type Invocation, type Tool, type Tools } from "./tools.js";

const MOST_ERROR_CHARACTERS = 16_000;
const FIELDS = ["description", "inputSchema", "outputSchema", "execute", "ask", "readOnly", "destructive"];

/** The fields of a ToolResult. */
export interface Answer {
  invocationId: string;
  result: { case: "outputJson" | "error"; value: string } | { case: "ask"; value: object };
  errorJson?: string;
  delivery?: CallStatus;
}

export type Definition = MessageInitShape<typeof ToolSchema>;

export interface Toolbox {
  find(name: string): Tool | undefined;
}

export const toolboxOf = (tools: Tools): Toolbox => ({
  find: (name) => (Object.hasOwn(tools, name) ? tools[name] : undefined),
});

export function define(tools: Tools): Definition[] {
  return Object.entries(tools).map(([name, tool]) => {
    if (typeof tool.execute !== "function") throw new TypeError(`the tool ${name} has no execute function`);
    if ("needsApproval" in tool) throw new TypeError(`the tool ${name} has needsApproval; use ask, or cellhost/ai`);
    // An instance of a class has fields for its own use.
    if (tool.constructor === Object) checkNames(tool, FIELDS);
    const { description, readOnly, destructive } = tool;
    const inputSchemaJson = schemaJson(tool.inputSchema, "input");
    const outputSchemaJson = schemaJson(tool.outputSchema, "output");
    return { name, description, readOnly, destructive, inputSchemaJson, outputSchemaJson };
  });
}

/** The answer is `ask`, with nothing done, if the call needs an approval that it does not have. */
export async function carryOut(tool: Tool, call: ToolCall, invocation: Invocation): Promise<Answer> {
  const { invocationId } = invocation;
  try {
    const input = await validate(tool.inputSchema, parse(call.inputJson || "{}"), "input");
    if (!invocation.approved && (typeof tool.ask === "function" ? await tool.ask(input, invocation) : tool.ask)) {
      return { invocationId, result: { case: "ask", value: {} } };
    }
    invocation.signal.throwIfAborted();
    return { invocationId, result: { case: "outputJson", value: encode(await tool.execute(input, invocation)) } };
  } catch (error) {
    if (error instanceof ForTheProgram) throw error;
    if (error instanceof Declined) return notSent(invocationId, error.message);
    const answer = rejection(invocationId, error instanceof Error ? error.message : error);
    return error instanceof ToolError ? withProperties(answer, error.properties) : answer;
  }
}

export function encode(output: unknown): string {
  try {
    return stringify(output, keepContents) ?? "null";
  } catch (error) {
    throw new TypeError(`the tool ran, but its result is not JSON: ${(error as Error).message}`, { cause: error });
  }
}

/** JSON.stringify would turn each of these into `{}`, or into an object of numbers. */
function keepContents(this: Record<string, unknown>, key: string, value: unknown): unknown {
  const original = this[key];
  if (original instanceof Uint8Array) return Buffer.from(original).toString("base64");
  if (typeof value !== "object" || value === null || Array.isArray(value)) return value;
  if (value instanceof ArrayBuffer) return Buffer.from(value).toString("base64");
  if (value instanceof Map) return Object.fromEntries(value);
  if (value instanceof Error) return { ...value, name: value.name, message: value.message };
  if (value instanceof Promise || Symbol.asyncIterator in value) throw new TypeError("it holds a promise or a stream");
  const isList = value instanceof Set || ArrayBuffer.isView(value) || "next" in value;
  return isList && Symbol.iterator in value ? [...(value as Iterable<unknown>)] : value;
}

function withProperties(answer: Answer, properties: object): Answer {
  try {
    return { ...answer, errorJson: encode(properties) };
  } catch {
    return answer;
  }
}

export function rejection(invocationId: string, message: unknown): Answer {
  const text = typeof message === "string" ? message : inspect(message);
  return { invocationId, result: { case: "error", value: text.slice(0, MOST_ERROR_CHARACTERS) } };
}

/** The rejection of a call whose tool has not run. */
export function notSent(invocationId: string, message: string): Answer {
  return { ...rejection(invocationId, message), delivery: CallStatus.NOT_SENT };
}
