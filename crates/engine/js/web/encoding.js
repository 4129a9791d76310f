// `TextEncoder` and `TextDecoder`.

const { encodeUtf8, encodingName, decode } = import.meta.host;

/**
 * A view of the bytes of a buffer, or of any other view.
 * @param {unknown} source
 * @param {string} name The argument, for an error.
 */
export function bytesOf(source, name) {
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  if (ArrayBuffer.isView(source)) return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  throw new TypeError(`The "${name}" argument must be an ArrayBuffer, a typed array or a DataView`);
}

/**
 * The longest start of some UTF-8 that fits `room` and ends between characters.
 * @param {Uint8Array} utf8
 * @param {number} room
 */
export function wholeCharacters(utf8, room) {
  while (room < utf8.length && (utf8[room] & 0xc0) === 0x80) room--;
  return utf8.subarray(0, room);
}

/** @param {Uint8Array} bytes */
export function decodeUtf8(bytes) {
  return /** @type {string} */ (decode(bytes, { id: 0, encoding: "utf-8", fatal: false, ignoreBOM: true }, true));
}

export class TextEncoder {
  get encoding() {
    return "utf-8";
  }

  encode(text = "") {
    return encodeUtf8(`${text}`);
  }

  /**
   * @param {string} text
   * @param {Uint8Array} target
   */
  encodeInto(text, target) {
    const fitting = wholeCharacters(encodeUtf8(`${text}`), target.length);
    target.set(fitting);
    return { read: decodeUtf8(fitting).length, written: fitting.length };
  }
}

let decodersMade = 0;

export class TextDecoder {
  /** @type {Decoder} */
  #decoder;

  /** @param {Options} [options] */
  constructor(label = "utf-8", options = undefined) {
    const encoding = encodingName(`${label}`);
    if (!encoding) throw new RangeError(`The "${label}" encoding is not supported`);
    this.#decoder = { id: ++decodersMade, encoding, fatal: !!options?.fatal, ignoreBOM: !!options?.ignoreBOM };
  }

  get encoding() {
    return this.#decoder.encoding;
  }

  get fatal() {
    return this.#decoder.fatal;
  }

  get ignoreBOM() {
    return this.#decoder.ignoreBOM;
  }

  /**
   * @param {unknown} input
   * @param {Options} [options]
   */
  decode(input = new Uint8Array(), options = undefined) {
    const text = decode(bytesOf(input, "input"), this.#decoder, !options?.stream);
    if (text === undefined) throw new TypeError(`The encoded data was not valid for encoding ${this.encoding}`);
    return text;
  }
}
