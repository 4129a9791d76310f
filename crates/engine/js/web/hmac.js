// The HMAC methods of `crypto.subtle`.

import { bytesOf } from "./encoding.js";

const { hmac, randomBytes } = import.meta.host;

/** @type {Record<string, number | undefined>} */
const BLOCK_BITS = { "SHA-1": 512, "SHA-256": 512, "SHA-384": 1024, "SHA-512": 1024 };

/** @type {WeakMap<object, Uint8Array>} */
const secrets = new WeakMap();

/** @param {any} algorithm */
const nameOf = (algorithm) => `${typeof algorithm === "object" ? algorithm?.name : algorithm}`.toUpperCase();

/** @param {unknown} algorithm */
function requireHmac(algorithm) {
  if (nameOf(algorithm) !== "HMAC") throw new DOMException("Unrecognized algorithm name: only HMAC is supported", "NotSupportedError");
}

/** @param {Options} algorithm */
function hashOf(algorithm) {
  requireHmac(algorithm);
  const name = nameOf(algorithm.hash);
  if (Object.hasOwn(BLOCK_BITS, name)) return name;
  throw new DOMException("Unrecognized hash name: use SHA-1, SHA-256, SHA-384 or SHA-512", "NotSupportedError");
}

class CryptoKey {
  /**
   * @param {Uint8Array} secret
   * @param {string} hash
   * @param {boolean} extractable
   * @param {Iterable<string>} usages
   */
  constructor(secret, hash, extractable, usages) {
    this.type = "secret";
    this.extractable = Boolean(extractable);
    this.algorithm = { name: "HMAC", hash: { name: hash }, length: secret.length * 8 };
    this.usages = [...usages];
    if (secret.length === 0) throw new DOMException("Zero-length key is not supported", "DataError");
    if (this.usages.length === 0 || this.usages.some((usage) => usage !== "sign" && usage !== "verify")) {
      throw new DOMException('The usages of an HMAC key must be "sign", "verify" or both', "SyntaxError");
    }
    secrets.set(this, secret);
  }
}

/** @param {CryptoKey} key */
function secretOf(key) {
  const secret = secrets.get(key);
  if (!secret) throw new TypeError("The key must be a CryptoKey from `await crypto.subtle.importKey(…)`");
  return secret;
}

/** @type {(usage: string, algorithm: unknown, key: CryptoKey, data: unknown) => Uint8Array<ArrayBuffer>} */
function signature(usage, algorithm, key, data) {
  requireHmac(algorithm);
  const secret = secretOf(key);
  if (!key.usages.includes(usage)) throw new DOMException(`Unable to use this key to ${usage}`, "InvalidAccessError");
  return hmac(hashOf(key.algorithm), secret, bytesOf(data, "data"));
}

/** @param {string} format */
function requireRaw(format) {
  if (format !== "raw") throw new DOMException('Only the key format "raw" is supported', "NotSupportedError");
}

export const hmacMethods = {
  /** @type {(format: string, data: unknown, algorithm: Options, extractable: boolean, usages: string[]) => Promise<CryptoKey>} */
  async importKey(format, data, algorithm, extractable, usages) {
    requireRaw(format);
    return new CryptoKey(bytesOf(data, "keyData").slice(), hashOf(algorithm), extractable, usages);
  },
  /** @type {(algorithm: Options, extractable: boolean, usages: string[]) => Promise<CryptoKey>} */
  async generateKey(algorithm, extractable, usages) {
    const hash = hashOf(algorithm);
    return new CryptoKey(randomBytes(Math.ceil((algorithm.length ?? BLOCK_BITS[hash]) / 8)), hash, extractable, usages);
  },
  /** @type {(format: string, key: CryptoKey) => Promise<ArrayBuffer>} */
  async exportKey(format, key) {
    requireRaw(format);
    const secret = secretOf(key);
    if (!key.extractable) throw new DOMException("The key is not extractable", "InvalidAccessError");
    return secret.slice().buffer;
  },
  /** @type {(algorithm: unknown, key: CryptoKey, data: unknown) => Promise<ArrayBuffer>} */
  sign: async (algorithm, key, data) => signature("sign", algorithm, key, data).buffer,
  /** @type {(algorithm: unknown, key: CryptoKey, given: unknown, data: unknown) => Promise<boolean>} */
  verify: async (algorithm, key, given, data) => signature("verify", algorithm, key, data).toHex() === bytesOf(given, "signature").toHex(),
};
