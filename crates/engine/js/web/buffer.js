// The everyday part of Node's `Buffer`.

import { defineHidden } from "../define.js";
import { decodeUtf8, wholeCharacters } from "./encoding.js";

const { encodeUtf8 } = import.meta.host;

const SHOWN_BYTES = 50;

/** @param {Uint8Array | Uint16Array} units */
function fromCharCodes(units) {
  const CHUNK = 8192;
  let text = "";
  for (let at = 0; at < units.length; at += CHUNK) text += Reflect.apply(String.fromCharCode, null, units.subarray(at, at + CHUNK));
  return text;
}

/**
 * @template {Uint8Array | Uint16Array} Units
 * @param {string} text
 * @param {Units} units
 */
function toCharCodes(text, units) {
  for (let at = 0; at < text.length; at++) units[at] = text.charCodeAt(at);
  return units;
}

/**
 * Like Node, it takes both alphabets, skips other characters and stops at the padding.
 * @param {string} text
 */
function fromBase64(text) {
  const digits = text.split("=", 1)[0].replaceAll("-", "+").replaceAll("_", "/").replace(/[^A-Za-z0-9+/]+/g, "");
  return Uint8Array.fromBase64(digits.length % 4 === 1 ? digits.slice(0, -1) : digits);
}

/** @param {string} text */
function fromHex(text) {
  const length = `${text}!`.search(/[^0-9a-f]/i);
  return Uint8Array.fromHex(text.slice(0, length - (length % 2)));
}

/** @param {string} text */
const fromLatin1 = (text) => toCharCodes(text, new Uint8Array(text.length));

/** @type {Record<string, [encode: (text: string) => Uint8Array<ArrayBuffer>, decode: (bytes: Uint8Array) => string]>} */
const CODECS = {
  utf8: [encodeUtf8, decodeUtf8],
  hex: [fromHex, (bytes) => bytes.toHex()],
  base64: [fromBase64, (bytes) => bytes.toBase64()],
  base64url: [fromBase64, (bytes) => bytes.toBase64({ alphabet: "base64url", omitPadding: true })],
  latin1: [fromLatin1, fromCharCodes],
  ascii: [fromLatin1, (bytes) => fromCharCodes(bytes.map((byte) => byte & 0x7f))],
  utf16le: [
    (text) => new Uint8Array(toCharCodes(text, new Uint16Array(text.length)).buffer),
    (bytes) => fromCharCodes(new Uint16Array(new Uint8Array(bytes).buffer, 0, bytes.length >> 1)),
  ],
};
const ALIASES = { "utf-8": CODECS.utf8, binary: CODECS.latin1, "utf-16le": CODECS.utf16le, ucs2: CODECS.utf16le, "ucs-2": CODECS.utf16le };
const ENCODINGS = new Map(Object.entries({ ...CODECS, ...ALIASES }));

/** @param {unknown} encoding */
function codec(encoding) {
  const found = ENCODINGS.get(typeof encoding === "string" && encoding ? encoding.toLowerCase() : "utf8");
  if (!found) throw new TypeError(`Unknown encoding: ${encoding}`);
  return { encode: found[0], decode: found[1] };
}

/** @param {Uint8Array} buffer */
const plain = (buffer) => new Uint8Array(buffer.buffer, buffer.byteOffset, buffer.length);

/** @type {(value: any, encoding?: unknown) => Uint8Array} */
const toBytes = (value, encoding) =>
  typeof value === "string" ? codec(encoding).encode(value) : typeof value === "number" ? Uint8Array.of(value) : plain(value);

/** @type {(left: Uint8Array, right: Uint8Array) => number} */
function compare(left, right) {
  let at = 0;
  while (at < left.length && left[at] === right[at]) at++;
  return Math.sign((left[at] ?? -1) - (right[at] ?? -1));
}

/** @type {(buffer: Uint8Array, method: "indexOf" | "lastIndexOf", value: unknown, from: any, encoding: unknown) => number} */
function search(buffer, method, value, from, encoding) {
  if (typeof from === "string") [from, encoding] = [undefined, from];
  if (typeof value === "number") return plain(buffer)[method](value & 0xff, from ?? (method === "indexOf" ? 0 : -1));
  const [bytes, wanted, step] = [plain(buffer), toBytes(value, encoding), method === "indexOf" ? 1 : -1];
  let at = from < 0 ? bytes.length + from : (from ?? (step > 0 ? 0 : bytes.length));
  if (step > 0) at = Math.max(at, 0);
  if (wanted.length === 0) return Math.min(at, bytes.length);
  for (; at >= 0 && (at = bytes[method](wanted[0], at)) >= 0; at += step) {
    if (wanted.every((byte, offset) => bytes[at + offset] === byte)) return at;
  }
  return -1;
}

// Its statics differ from a typed array's in ways that a subclass's type may not.
export class Buffer extends /** @type {new (...parameters: any[]) => Uint8Array} */ (Uint8Array) {
  /** @param {any[]} parameters */
  constructor(...parameters) {
    const [text, encoding] = parameters;
    super(...(typeof text === "string" ? [codec(encoding).encode(text).buffer] : parameters));
  }

  /** @type {(value: any, encodingOrOffset?: any, length?: number) => Buffer} */
  static from(value, encodingOrOffset, length) {
    if (typeof value === "string") return new Buffer(value, encodingOrOffset);
    if (value instanceof ArrayBuffer) return new Buffer(value, encodingOrOffset, length);
    if (value?.type === "Buffer") return new Buffer(value.data);
    if (typeof value?.length === "number") return new Buffer(value);
    throw new TypeError("The first argument must be a string, a Buffer, an ArrayBuffer, an array or an array-like object");
  }

  /** @type {(size: number, fill?: unknown, encoding?: string) => Buffer} */
  static alloc(size, fill = 0, encoding = undefined) {
    if (typeof size !== "number") throw new TypeError('The "size" argument must be of type number');
    return new Buffer(size).fill(fill, 0, size, encoding);
  }

  /** @param {number} size */
  static allocUnsafe(size) {
    return Buffer.alloc(size);
  }

  /** @param {unknown} value */
  static isBuffer(value) {
    return value instanceof Buffer;
  }

  /** @param {unknown} encoding */
  static isEncoding(encoding) {
    return ENCODINGS.has(`${encoding}`.toLowerCase());
  }

  /** @type {(value: string | ArrayBuffer | ArrayBufferView, encoding?: string) => number} */
  static byteLength(value, encoding) {
    if (typeof value === "string") return codec(encoding).encode(value).length;
    if (typeof value?.byteLength === "number") return value.byteLength;
    throw new TypeError('The "string" argument must be a string, a Buffer or an ArrayBuffer');
  }

  /** @type {(parts: Uint8Array[], length?: number) => Buffer} */
  static concat(parts, length) {
    if (!parts.every((part) => part instanceof Uint8Array)) throw new TypeError('Each item of "list" must be a Buffer or Uint8Array');
    const joined = new Buffer(length ?? parts.reduce((sum, part) => sum + part.length, 0));
    parts.reduce((at, part) => at + Buffer.prototype.copy.call(part, joined, at), 0);
    return joined;
  }

  static compare = compare;

  /** @type {(encoding?: string, start?: number, end?: number) => string} */
  toString(encoding = "utf8", start = 0, end = this.length) {
    return codec(encoding).decode(plain(this).subarray(Math.max(start, 0), Math.max(end, 0)));
  }

  toJSON() {
    return { type: "Buffer", data: [...this] };
  }

  /** @param {Uint8Array} other */
  equals(other) {
    return compare(this, other) === 0;
  }

  /** @type {(other: Uint8Array, otherStart?: number, otherEnd?: number, start?: number, end?: number) => number} */
  compare(other, otherStart, otherEnd, start, end) {
    return compare(this.subarray(start, end), other.subarray(otherStart, otherEnd));
  }

  /** @type {(start?: number, end?: number) => any} */
  slice(start, end) {
    return this.subarray(start, end);
  }

  /** @type {(target: Uint8Array, at?: number, start?: number, end?: number) => number} */
  copy(target, at = 0, start = 0, end = this.length) {
    const copied = plain(this).subarray(start, end).subarray(0, Math.max(target.length - at, 0));
    if (copied.length > 0) target.set(copied, at);
    return copied.length;
  }

  /** @type {(text: string, ...settings: any[]) => number} */
  write(text, ...settings) {
    const { encode } = codec(typeof settings.at(-1) === "string" ? settings.pop() : undefined);
    const [at = 0, most = Infinity] = settings;
    const [bytes, room] = [encode(text), Math.min(most, this.length - at)];
    const written = encode === encodeUtf8 ? wholeCharacters(bytes, room) : bytes.subarray(0, room);
    this.set(written, at);
    return written.length;
  }

  /** @type {(value: unknown, ...settings: any[]) => this} */
  fill(value, ...settings) {
    const pattern = toBytes(value, typeof settings.at(-1) === "string" ? settings.pop() : undefined);
    const filled = plain(this).subarray(settings[0], settings[1]);
    if (pattern.length <= 1) filled.fill(pattern[0]);
    else for (let at = 0; at < filled.length; at++) filled[at] = pattern[at % pattern.length];
    return this;
  }

  /** @type {(value: unknown, from?: unknown, encoding?: string) => number} */
  indexOf(value, from, encoding) {
    return search(this, "indexOf", value, from, encoding);
  }

  /** @type {(value: unknown, from?: unknown, encoding?: string) => number} */
  lastIndexOf(value, from, encoding) {
    return search(this, "lastIndexOf", value, from, encoding);
  }

  /** @type {(value: unknown, from?: unknown, encoding?: string) => boolean} */
  includes(value, from, encoding) {
    return this.indexOf(value, from, encoding) >= 0;
  }

  [Symbol.for("nodejs.util.inspect.custom")]() {
    const [shown, more] = [this.toString("hex", 0, SHOWN_BYTES).match(/../g) ?? [], this.length - SHOWN_BYTES];
    return `<Buffer ${shown.join(" ")}${more > 0 ? ` ... ${more} more byte${more > 1 ? "s" : ""}` : ""}>`;
  }
}

// `readUInt32LE`, `writeDoubleBE` and their kin.
const INTEGERS = ["Int8", "Uint8", "Int16", "Uint16", "Int32", "Uint32", "BigInt64", "BigUint64"];
for (const [name, type] of [...INTEGERS.map((type) => [type, type]), ["Float", "Float32"], ["Double", "Float64"]]) {
  const size = Number(type.replace(/\D+/, "")) / 8;
  const half = 1n << BigInt(8 * size - 1);
  const [least, most] = type.includes("Float") ? [-Infinity, Infinity] : type.includes("Uint") ? [0, 2n * half - 1n] : [-half, half - 1n];
  /** @type {(buffer: Buffer) => any} */
  const view = (buffer) => new DataView(buffer.buffer, buffer.byteOffset, buffer.length);
  for (const order of size === 1 ? [""] : ["LE", "BE"]) {
    for (const spelling of new Set([name, name.replace("Uint", "UInt")])) {
      defineHidden(Buffer.prototype, {
        /** @this {Buffer} */
        [`read${spelling}${order}`](at = 0) {
          return view(this)[`get${type}`](at, order === "LE");
        },
        /** @type {(this: Buffer, value: number | bigint, at?: number) => number} */
        [`write${spelling}${order}`](value, at = 0) {
          if (value < least || value > most) throw new RangeError(`The value must be >= ${least} and <= ${most}. Received ${value}`);
          view(this)[`set${type}`](at, value, order === "LE");
          return at + size;
        },
      });
    }
  }
}
