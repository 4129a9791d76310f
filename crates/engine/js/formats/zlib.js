// `node:zlib`.

import { Buffer } from "../web/buffer.js";

const { zlib, encodeUtf8 } = import.meta.host;

const DEFAULT_LEVEL = 6;

/** @param {unknown} data */
function bytesOf(data) {
  if (typeof data === "string") return encodeUtf8(data);
  if (ArrayBuffer.isView(data)) return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  if (data instanceof ArrayBuffer) return new Uint8Array(data);
  throw new TypeError('zlib expects a string or bytes. For base64, pass Buffer.from(text, "base64")');
}

/** @type {(method: string) => (data: unknown, options?: Options) => Uint8Array} */
const converter = (method) => (data, options) => Buffer.from(zlib(method, bytesOf(data), options?.level >= 0 ? options?.level : DEFAULT_LEVEL).buffer);

export const [gzipSync, gunzipSync] = [converter("gzip"), converter("gunzip")];
export const [deflateSync, inflateSync] = [converter("deflate"), converter("inflate")];
export const [deflateRawSync, inflateRawSync] = [converter("deflateRaw"), converter("inflateRaw")];

export default { gzipSync, gunzipSync, deflateSync, inflateSync, deflateRawSync, inflateRawSync };
