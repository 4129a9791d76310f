// Carries out a call of `exec`, and streams what its script prints.

import { randomUUID } from "node:crypto";

import type { ModelMessage, ToolSet } from "ai";

import { InnerTool, raise, type Outer, type Policy } from "./ai-calls.js";
import { digest, findEarlier, type Pauses } from "./ai-earlier.js";
import type { ExecInput } from "./ai-steps.js";
import { CellhostError, ScriptError, warn } from "./errors.js";
import type { Credentials, Options } from "./options.js";
import type { Paused } from "./result.js";
import type { Runner } from "./runner.js";
import { resuming, type Order } from "./script.js";

// eslint-disable-next-line @typescript-eslint/no-explicit-any -- Each generation has its own type of context.
type OfRequest<Value> = (request: { runtimeContext: any; messages: ModelMessage[] }) => Value | PromiseLike<Value>;

export interface AiOptions extends Options {
  /** Names the conversation, such as by its user and its chat. A paused script resumes only under the same name. */
  session?: OfRequest<string>;
  /** Added to `credentials`, for one request. */
  userCredentials?: OfRequest<Credentials>;
  /** Where an earlier release kept its paused scripts. Nothing new is put there. */
  pauses?: Pauses;
}

export interface Adapter {
  runner: Runner;
  tools: ToolSet;
  options: AiOptions;
}

export interface ExecOutput {
  /** In a preliminary output, the end of what has been printed so far. */
  text: string;
  /** Images and sounds, in base64. */
  files: { mediaType: string; data: string }[];
  /** Only in a preliminary output: the latest value that a generator tool has yielded. */
  progress?: { toolCallId: string; toolName: string; output: unknown };
  paused?: Paused & { conversation: string };
  /** Marks a preliminary output, which a browser keeps as the result if its request is stopped. */
  isPartial?: boolean;
}

const UNSEEN_POLICY =
  "the script was not run, because a toolApproval would not see its calls; " +
  "in place of tools, toolApproval and prepareStep, pass `...exec.settings({ tools, toolApproval, prepareStep })`";
const LOST = "The paused script is no longer stored, so nothing was run now. Its earlier calls were made.";
/** Each streamed item costs the app an event, and a script can print millions. */
const MOST_STREAMED_ITEMS = 1000;
const MOST_SHOWN_CHARACTERS = 10_000;

/** The SDK shows a tool's error only to the model, so the program gets a warning too. */
export function refuseUnguarded(): never {
  warn(UNSEEN_POLICY);
  throw new CellhostError(UNSEEN_POLICY);
}

export async function* execute(adapter: Adapter, input: ExecInput, outer: Outer, policy: Policy) {
  const shown: ExecOutput = { text: "", files: [] };
  if (input.call) return void (yield { ...shown, text: "Approved" });

  // A slow reader gets only the latest state, so nothing piles up.
  let [hasNews, hasEnded, wake] = [true, false, () => {}];
  function show(news: Partial<ExecOutput>): void {
    Object.assign(shown, news);
    hasNews = true;
    wake();
  }

  const { runner, tools, options } = adapter;
  const { conversation, request, store } = await plan(input, outer, options.pauses);
  const asker = { runtimeContext: policy.runtimeContext, messages: outer.messages };
  const session = options.session ? await options.session(asker) : `cellhost/${conversation}`;
  // A name made of a missing value, such as "undefined/1", would be the same for every user.
  if (!session || typeof session !== "string" || /\b(undefined|null)\b/.test(session)) {
    raise(new TypeError(`\`session\` must return the name of a conversation, and returned "${session}"`));
  }
  const onProgress = (progress: ExecOutput["progress"]) => show({ progress });
  const running = runner.run({
    request: { ...request, maxStreamedItems: MOST_STREAMED_ITEMS },
    toolbox: { find: (name) => tools[name] && new InnerTool(name, tools, outer, policy, onProgress) },
    session,
    store,
    wallTimeMs: typeof policy.timeout === "object" ? policy.timeout.tools?.execMs : undefined,
    credentials: await options.userCredentials?.(asker),
    // A script that a user has answered is finished even if that user's request is cancelled.
    signal: request.continuation ? undefined : outer.abortSignal,
    onOutput: (item) =>
      typeof item === "string" && show({ text: `${shown.text}${item}\n`.slice(-MOST_SHOWN_CHARACTERS) }),
  });
  void Promise.allSettled([running]).then(() => {
    hasEnded = true;
    wake();
  });
  while (hasNews || !hasEnded) {
    if (hasNews) {
      hasNews = false;
      yield { ...shown, isPartial: true };
    } else {
      await new Promise<void>((resolve) => (wake = resolve));
    }
  }

  const result = await running;
  if (result.error) throw new ScriptError(String(result), result.error.kind);
  const files = [...result.images, ...result.audio].map(({ mediaType, url }) => ({
    mediaType,
    data: url.split(",")[1] ?? "",
  }));
  const paused = result.paused && { ...(JSON.parse(JSON.stringify(result.paused)) as Paused), conversation };
  yield { text: String(result), files, ...(paused && { paused }) };
}

const isApproval = (message?: ModelMessage) =>
  message?.role === "tool" && message.content.some(({ type }) => type === "tool-approval-response");

async function plan(
  { source, conversation, token, answers }: ExecInput,
  { toolCallId, messages }: Outer,
  pauses?: Pauses,
): Promise<Pick<Order, "request" | "store"> & { conversation: string }> {
  const earlierId = conversation ? /^\s*\/\/ continue (\S+)\s*$/.exec(source)?.[1] : toolCallId;
  if (conversation && !earlierId) return { conversation, request: token ? resuming(token, answers ?? []) : { source } };

  // An earlier release took one answer for all the calls of a pause.
  const pause = await findEarlier(pauses, earlierId ?? "", messages);
  if (
    pause?.source &&
    !pause.script &&
    !conversation &&
    ![false, 0].includes((await pauses?.delete(toolCallId)) as 0)
  ) {
    return { conversation: randomUUID(), request: { source } };
  }
  if (!pause?.script) throw new CellhostError(conversation || isApproval(messages.at(-1)) ? LOST : UNSEEN_POLICY);
  const request = resuming(
    pause.script.token,
    conversation ? [] : pause.calls.map(({ id }) => ({ id, approved: true })),
  );
  // The model's own call to continue a script answers nothing, and so asks again.
  if (conversation && !answers) request.declineOthers = undefined;
  return { conversation: digest(pause.script.token), request, store: pause.script.store };
}
