// The client for turns and conversations.

import { randomUUID } from "node:crypto";

import type { DescMessage, DescMethodUnary, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import type { StandardSchemaV1 } from "@standard-schema/spec";

import { Connection } from "./connection.js";
import * as api from "./generated/cellhost/v1/agent_service_pb.js";
import { checkNames, HOST_OPTIONS, type HostOptions } from "./options.js";
import { enumOf, plain, type Plain } from "./plain.js";
import { define, toolboxOf } from "./toolbox.js";
import { schemaJson, type Tools } from "./tools.js";
import { Answers, type OnApproval } from "./turn-answers.js";
import { TurnStream, type Origin } from "./turn-stream.js";
import { Turn, type Image, type TurnResult } from "./turn.js";

export interface AgentOptions<Schemas> extends HostOptions {
  tools?: Tools<Schemas>;
  /** The path of Codex, for a private host. */
  codex?: string;
}

export interface TurnSettings {
  model?: string;
  effort?: string;
  cwd?: string;
  instructions?: string;
  baseInstructions?: string;
  mcpServers?: string[];
  sandbox?: "read_only" | "workspace_write" | "danger_full_access";
  approvals?: "never" | "on_request" | "untrusted";
  shell?: boolean;
  webSearch?: boolean;
  goals?: boolean;
  viewImage?: boolean;
}

export interface WatchOptions<Schema = undefined> {
  /** A Standard Schema or a JSON Schema that the final text must match. */
  output?: Schema;
  /** In place of the client's tools. */
  tools?: Tools;
  onApproval?: OnApproval;
  /** Aborting it closes the turn. */
  signal?: AbortSignal;
}

export interface TurnOptions<Schema = undefined> extends WatchOptions<Schema> {
  conversation?: string;
  requestId?: string;
  images?: Image[];
  settings?: TurnSettings;
  ifBusy?: "reject" | "steer" | "queue";
  ifChanged?: "reject" | "update";
  replaceAll?: boolean;
  reasoningSummaries?: boolean;
  /** You answer "approvalRequest" events with `turn.resolve`. `onApproval` implies it. */
  canApprove?: boolean;
  /** Lets the turn go on when you stop following it. */
  detach?: boolean;
}

type OutputOf<Schema> = Schema extends undefined
  ? string
  : Schema extends StandardSchemaV1
    ? StandardSchemaV1.InferOutput<Schema>
    : unknown;

const rpc = api.AgentService.method;
const WATCH_OPTIONS = ["output", "tools", "onApproval", "signal"];
const TURN_OPTIONS = [
  "conversation",
  "requestId",
  "images",
  "settings",
  "ifBusy",
  "ifChanged",
  "replaceAll",
  "reasoningSummaries",
  "canApprove",
  "detach",
];

/** Runs turns on Codex. Give it `codex`, the path of that program, or the `server` of a host that has one. */
export class AgentClient<Schemas = unknown> {
  readonly #connection: Connection;
  readonly #tools: Tools;
  readonly #definitions;
  readonly #credentials?: Record<string, string>;

  constructor(options: AgentOptions<Schemas> = {}) {
    checkNames(options, ["tools", "codex", ...HOST_OPTIONS]);
    const { codex, hostArgs } = options;
    this.#tools = (options.tools ?? {}) as Tools;
    this.#definitions = define(this.#tools);
    this.#connection = new Connection({
      ...options,
      hostArgs: codex ? ["--codex", codex, ...(hostArgs ?? [])] : hostArgs,
    });
    this.#credentials = options.credentials;
  }

  /** Runs a turn to its end. */
  async run<Schema = undefined>(
    prompt: string,
    options: TurnOptions<Schema> = {},
  ): Promise<TurnResult<OutputOf<Schema>>> {
    return (await this.turn(prompt, options)).result();
  }

  /** Starts a turn, and resolves once the host has accepted it. */
  async turn<Schema = undefined>(prompt: string, options: TurnOptions<Schema> = {}): Promise<Turn<OutputOf<Schema>>> {
    checkNames(options, [...WATCH_OPTIONS, ...TURN_OPTIONS]);
    const { conversation, images, replaceAll, reasoningSummaries, settings = {} } = options;
    checkNames(settings, Object.keys(api.TurnSettingsSchema.field));
    const request = {
      ...{ prompt, conversation, images, replaceAll, reasoningSummaries },
      // With these two, the turn survives a broken connection, and the request is safe to repeat.
      requestId: options.requestId || randomUUID(),
      detach: true,
      settings: {
        mcpServers: this.#connection.mcpServers,
        ...settings,
        sandbox: enumOf(api.SandboxModeSchema, settings.sandbox),
        approvals: enumOf(api.ApprovalPolicySchema, settings.approvals),
      },
      tools: options.tools ? define(options.tools) : this.#definitions,
      outputSchemaJson: schemaJson(options.output, "output"),
      ifBusy: enumOf(api.IfBusySchema, options.ifBusy),
      ifChanged: enumOf(api.IfChangedSchema, options.ifChanged),
      credentials: this.#credentials,
      canApprove: options.canApprove ?? Boolean(options.onApproval),
    };
    return this.#follow({ request }, options, !options.detach);
  }

  /** Follows a running or ended turn from the event after that number, and answers its open calls. */
  async watch<Schema = undefined>(
    turnId: string,
    options: WatchOptions<Schema> & { after?: number } = {},
  ): Promise<Turn<OutputOf<Schema>>> {
    checkNames(options, ["after", ...WATCH_OPTIONS]);
    return this.#follow({ turnId, after: options.after ?? 0 }, options, false);
  }

  #follow<Output>(origin: Origin, { tools, output, onApproval, signal }: WatchOptions<unknown>, isOurs: boolean) {
    const stream = new TurnStream(this.#connection, origin);
    const answers = new Answers(stream, toolboxOf(tools ?? this.#tools), onApproval);
    return new Turn<Output>({ stream, answers, output, isOurs, signal }).begin();
  }

  async #call<I extends DescMessage, O extends DescMessage>(
    method: DescMethodUnary<I, O>,
    request: MessageInitShape<I>,
  ): Promise<Plain<MessageShape<O>>> {
    return plain(method.output, await this.#connection.call(method, request));
  }

  getConversation(conversation: string): Promise<Plain<api.GetConversationResponse>> {
    return this.#call(rpc.getConversation, { conversation });
  }

  async *listConversations(): AsyncGenerator<Plain<api.ListedConversation>> {
    for await (const page of pages((pageToken) => this.#call(rpc.listConversations, { pageToken })))
      yield* page.conversations;
  }

  /** Newest first. */
  async *listTurns(conversation: string): AsyncGenerator<Plain<api.PastTurn>> {
    for await (const page of pages((pageToken) => this.#call(rpc.listTurns, { conversation, pageToken })))
      yield* page.turns;
  }

  /** The transcript, oldest first. */
  async *listItems(conversation: string, turnId?: string): AsyncGenerator<Plain<api.TranscriptItem>> {
    for await (const page of pages((pageToken) => this.#call(rpc.listItems, { conversation, turnId, pageToken })))
      yield* page.items;
  }

  async listModels(): Promise<Plain<api.Model>[]> {
    return (await this.#call(rpc.listModels, {})).models;
  }

  async forkConversation(conversation: string, newConversation: string, lastTurnId?: string): Promise<void> {
    await this.#call(rpc.forkConversation, { conversation, newConversation, lastTurnId });
  }

  /** Has the model summarise the history, and returns the result of that turn. */
  async compactConversation(conversation: string): Promise<Plain<api.TurnResult> | undefined> {
    return (await this.#call(rpc.compactConversation, { conversation })).result;
  }

  async closeConversation(conversation: string): Promise<void> {
    await this.#call(rpc.closeConversation, { conversation });
  }

  async deleteConversation(conversation: string): Promise<void> {
    await this.#call(rpc.deleteConversation, { conversation });
  }

  close(): Promise<void> {
    return this.#connection.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

async function* pages<Page extends { nextPageToken: string }>(fetchPage: (token: string) => Promise<Page>) {
  let token = "";
  do {
    const page = await fetchPage(token);
    token = page.nextPageToken;
    yield page;
  } while (token);
}
