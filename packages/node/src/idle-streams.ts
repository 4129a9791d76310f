// The streams that wait for a client's next script, which then needs no new process.
//
// A stream without a session also holds the finished calls of its failed script, so the corrected script must get that
// stream. If overlapping scripts fail, nobody knows which one is being corrected. Their streams are then closed, and
// reuseFinishedCalls() throws, where the wrong stream would let it repeat calls.

import type { Stream } from "./stream.js";

const MOST_IDLE_STREAMS = 8;

interface Idle {
  /** What the stream was opened for. */
  key: string;
  stream: Stream;
  hasFinishedCalls: boolean;
}

export class IdleStreams {
  #idle: Idle[] = [];
  /** How often a stream with finished calls has come back. */
  failures = 0;

  take(key: string): Idle | undefined {
    const fitting = this.#idle.filter((idle) => idle.key === key && idle.stream.isOpen);
    const chosen = fitting.find((idle) => idle.hasFinishedCalls) ?? fitting.at(-1);
    this.#idle = this.#idle.filter((idle) => idle !== chosen);
    return chosen;
  }

  put(idle: Idle, failuresAtStart: number): void {
    const isAmbiguous = idle.hasFinishedCalls && this.failures !== failuresAtStart;
    if (idle.hasFinishedCalls) this.failures++;
    this.#idle.push(idle);
    if (isAmbiguous) {
      for (const { key, stream } of this.#idle) if (key === idle.key) stream.close();
      this.#idle = this.#idle.filter(({ key }) => key !== idle.key);
    }
    if (this.#idle.length > MOST_IDLE_STREAMS) this.#idle.shift()?.stream.close();
  }
}
