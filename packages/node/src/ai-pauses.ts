// Keeps the scripts that wait for an approval, and words what a denial leaves of one.

import { conversationKey, type ExecCall } from "./ai-messages.js";
import { warn } from "./errors.js";
import { Recent } from "./recent.js";
import type { Call, Result } from "./result.js";

/** Where paused scripts are kept. A Map fits, and so does a client of Redis with a `delete` method. */
export interface Pauses {
  get(key: string): string | null | undefined | PromiseLike<string | null | undefined>;
  set(key: string, value: string): unknown;
  delete(key: string): unknown;
}

export interface Pause {
  /** The source of the call of `exec` whose approval continues the script. It is null while no call has asked. */
  source: string | null;
  /** It is missing if the script has not begun, because `exec` itself needs the approval, or if it was denied. */
  script?: { token: string; store: Record<string, string> };
  calls: Call[];
  /** The script's latest calls before this pause, as the model should read them. */
  made: string[];
  madeCount: number;
  /** What the model should be told if the waiting calls are denied. It is empty if the script has done nothing. */
  denial: string;
  /**
   * The only conversation that may answer, if the pause has replaced another with the same id. Otherwise any may,
   * because a conversation's key changes when its history is trimmed.
   */
  owner?: string;
}

const MOST_CHARACTERS = 256 << 20;
const MOST_LISTED_CALLS = 50;
const MOST_SHOWN_INPUT = 200;

export const NOT_BEGUN: Pause = { source: null, calls: [], made: [], madeCount: 0, denial: "" };

export function pauseOf(result: Result, store: Record<string, string>, earlier: Pause): Pause | undefined {
  if (!result.paused) return undefined;
  const { token, calls } = result.paused;
  const added = result.calls.filter(({ id }) => !calls.some((waiting) => waiting.id === id));
  const made = [...earlier.made, ...added.map(shown)].slice(-MOST_LISTED_CALLS);
  const madeCount = earlier.madeCount + added.length;
  const denial = [
    "The script was stopped at a call that needed an approval. These calls were not made:",
    ...calls.map(shown),
    "It had already made these calls, so do not repeat them:",
    ...(madeCount > made.length ? [`(${madeCount - made.length} earlier calls)`] : []),
    ...made,
    ...(result.text ? ["It had printed:", result.text] : []),
  ];
  return { source: null, script: { token, store }, calls, made, madeCount, denial: madeCount ? denial.join("\n") : "" };
}

function shown({ name, input }: Call): string {
  const text = JSON.stringify(input) ?? "";
  // The round trip through bytes replaces the half of a surrogate pair that a cut may leave.
  return `${name}(${text.length <= MOST_SHOWN_INPUT ? text : `${Buffer.from(text.slice(0, MOST_SHOWN_INPUT))}…`})`;
}

/** Pauses by the id of their call of `exec`. */
export class PauseStore {
  constructor(private readonly pauses: Pauses = new Recent<string>(MOST_CHARACTERS, (pause) => pause.length)) {}

  async find(toolCallId: string): Promise<Pause | undefined> {
    const kept = await this.pauses.get(toolCallId);
    return kept ? (JSON.parse(kept) as Pause) : undefined;
  }

  async keep(call: ExecCall, pause: Pause): Promise<void> {
    const replaced = await this.find(call.toolCallId);
    if (replaced?.script) warn(`two paused scripts have the tool call id ${call.toolCallId}, so the first is dropped`);
    await this.pauses.set(call.toolCallId, JSON.stringify({ ...pause, owner: replaced && conversationKey(call) }));
  }

  async take(call: ExecCall, isWanted: (pause: Pause) => boolean): Promise<Pause | undefined> {
    const pause = await this.#findOwn(call);
    if (!pause || !isWanted(pause)) return undefined;
    // If the store says that it had nothing to delete, another request has taken the script in the meantime.
    const wasThere = await this.pauses.delete(call.toolCallId);
    return wasThere === false || wasThere === 0 ? undefined : pause;
  }

  /** Drops a denied script, and keeps what the model is to be told about it in each later step. */
  async deny(call: ExecCall): Promise<string> {
    const pause = await this.#findOwn(call);
    if (!pause) return "";
    const { denial, owner } = pause;
    if (!denial) await this.pauses.delete(call.toolCallId);
    else if (pause.script) await this.pauses.set(call.toolCallId, JSON.stringify({ ...NOT_BEGUN, denial, owner }));
    return denial;
  }

  async #findOwn(call: ExecCall): Promise<Pause | undefined> {
    const pause = await this.find(call.toolCallId);
    return pause?.owner && pause.owner !== conversationKey(call) ? undefined : pause;
  }
}

export const awaitsAsking = ({ source, script }: Pause) => source === null && script !== undefined;
