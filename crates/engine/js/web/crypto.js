// `crypto`: random values, digests and HMAC.

import { bytesOf } from "./encoding.js";
import { hmacMethods } from "./hmac.js";

const { digest, randomBytes } = import.meta.host;

const MOST_RANDOM_BYTES = 65536;

export const crypto = {
  randomUUID() {
    const bytes = randomBytes(16);
    bytes[6] = (bytes[6] & 0x0f) | 0x40;
    bytes[8] = (bytes[8] & 0x3f) | 0x80;
    return bytes.toHex().replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
  },

  /** @param {Uint8Array} array */
  getRandomValues(array) {
    if (!ArrayBuffer.isView(array) || !/^(Big)?(Int|Uint)/.test(array[Symbol.toStringTag])) {
      throw new DOMException("The data argument must be an integer-type TypedArray", "TypeMismatchError");
    }
    if (array.byteLength > MOST_RANDOM_BYTES) {
      throw new DOMException("The requested length exceeds 65,536 bytes", "QuotaExceededError");
    }
    bytesOf(array, "array").set(randomBytes(array.byteLength));
    return array;
  },

  subtle: {
    ...hmacMethods,
    /**
     * @param {string | { name: string }} algorithm
     * @param {unknown} data
     */
    async digest(algorithm, data) {
      const name = typeof algorithm === "object" ? algorithm?.name : algorithm;
      const hash = digest(`${name}`.toWellFormed().toUpperCase(), bytesOf(data, "data"));
      if (hash) return hash.buffer;
      throw new DOMException("Unrecognized algorithm name: use SHA-1, SHA-256, SHA-384 or SHA-512", "NotSupportedError");
    },
  },
};
