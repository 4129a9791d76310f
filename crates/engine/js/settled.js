// `as_settled` and `stream_settled`.

/** @typedef {{ index: unknown } & PromiseSettledResult<unknown>} Settled */

/**
 * Subscribes at once, and yields each result in the order of settling.
 * @param {Iterable<unknown>} inputs
 * @returns {AsyncGenerator<Settled>}
 */
export function asSettled(inputs) {
  const entries = inputs instanceof Map ? [...inputs] : [...inputs].map((input, index) => [index, input]);
  /** @type {(Settled | undefined)[]} */
  const results = [];
  /** @type {((value?: unknown) => void) | undefined} */
  let wake;
  /** @param {Settled} result */
  const record = (result) => {
    results.push(result);
    wake?.();
  };
  for (const [index, input] of entries) {
    Promise.resolve(input).then(
      (value) => record({ index, status: "fulfilled", value }),
      (reason) => record({ index, status: "rejected", reason }),
    );
  }
  const count = entries.length;
  return (async function* () {
    for (let next = 0; next < count; next++) {
      if (next === results.length) await new Promise((resolve) => (wake = resolve));
      const result = /** @type {Settled} */ (results[next]);
      results[next] = undefined;
      yield result;
    }
  })();
}

/**
 * @param {Iterable<unknown>} inputs
 * @param {unknown} callback
 */
export async function streamSettled(inputs, callback) {
  if (typeof callback !== "function") throw new TypeError("stream_settled requires a callback");
  for await (const result of asSettled(inputs)) await callback(result);
}
