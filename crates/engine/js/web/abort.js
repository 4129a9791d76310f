// `AbortController`, `AbortSignal`, and the tool calls that a signal can cancel.

const { call, abortCall } = import.meta.host;

/** @typedef {((event: object) => void) | { handleEvent(event: object): void }} Listener */

/** Only this module may make a signal. */
const OWN = Symbol();
/** @type {(signal: AbortSignal, reason: unknown) => void} */
let abort;

export class AbortSignal {
  #aborted = false;
  /** @type {unknown} */
  #reason;
  /** @type {Set<Listener>} */
  #listeners = new Set();
  /** @type {((event: object) => void) | null} */
  onabort = null;

  /** @param {symbol} key */
  constructor(key) {
    if (key !== OWN) throw new TypeError("Illegal constructor");
  }

  get aborted() {
    return this.#aborted;
  }

  get reason() {
    return this.#reason;
  }

  throwIfAborted() {
    if (this.#aborted) throw this.#reason;
  }

  /** @type {(type: string, listener: Listener) => void} */
  addEventListener(type, listener) {
    if (type === "abort" && listener) this.#listeners.add(listener);
  }

  /** @type {(type: string, listener: Listener) => void} */
  removeEventListener(type, listener) {
    if (type === "abort") this.#listeners.delete(listener);
  }

  /** @param {unknown} [reason] */
  static abort(reason) {
    const signal = new AbortSignal(OWN);
    abort(signal, reason);
    return signal;
  }

  /** @param {number} millis */
  static timeout(millis) {
    const signal = new AbortSignal(OWN);
    // The error is made here, so that its stack trace shows the script's line.
    const reason = new DOMException("The operation was aborted due to timeout", "TimeoutError");
    globalThis.setTimeout(() => abort(signal, reason), millis);
    return signal;
  }

  /** @param {Iterable<AbortSignal>} signals */
  static any(signals) {
    const signal = new AbortSignal(OWN);
    for (const source of signals) {
      if (source.aborted) abort(signal, source.reason);
      source.addEventListener("abort", () => abort(signal, source.reason));
    }
    return signal;
  }

  static {
    abort = (signal, reason = new DOMException("This operation was aborted", "AbortError")) => {
      if (signal.#aborted) return;
      [signal.#aborted, signal.#reason] = [true, reason];
      const event = { type: "abort", target: signal, currentTarget: signal };
      for (const listener of [signal.onabort, ...signal.#listeners]) {
        try {
          if (typeof listener === "function") listener.call(signal, event);
          else listener?.handleEvent(event);
        } catch (error) {
          // The other listeners still run, and the error fails the cell as an unhandled rejection.
          Promise.reject(error);
        }
      }
      signal.#listeners.clear();
    };
  }
}

export class AbortController {
  #signal = new AbortSignal(OWN);

  get signal() {
    return this.#signal;
  }

  /** @param {unknown} [reason] */
  abort(reason) {
    abort(this.#signal, reason);
  }
}

/** @type {(tool: number, input: unknown, wantsResponse: boolean, signal: unknown) => Promise<unknown>} */
export function callWithSignal(tool, input, wantsResponse, signal) {
  if (!(signal instanceof AbortSignal)) throw new TypeError("The option `signal` must be an AbortSignal");
  let number = 0;
  const cancel = () => abortCall(number, signal.reason);
  if (signal.aborted) {
    cancel();
    return Promise.reject(signal.reason);
  }
  const result = call(tool, input, wantsResponse, (opened) => void (number = opened));
  signal.addEventListener("abort", cancel);
  return result.finally(() => signal.removeEventListener("abort", cancel));
}
