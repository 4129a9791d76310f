/** The Rust functions that the host's own modules may call. */
interface Host {
  load<Name extends keyof LazyModules>(name: Name): LazyModules[Name];
  now(): number;
  call(tool: number, input: unknown, wantsResponse?: boolean, opened?: (call: number) => void): Promise<unknown>;
  abortCall(call: number, reason: unknown): void;
  listTools(): object[];
  toolNames(): string[];
  toolIndex(name: string): number | undefined;
  contentBlock(block: unknown): void;
  traceHook(error: unknown, sites: CallSite[]): unknown;
  parseDate(text: string): [year: number, month: number, day: number, millis: number, offsetMinutes?: number] | undefined;
  defaultLocale: string;
  icu(request: string): any;
  selectCollator(options: string): void;
  compare(left: string, right: string): number;
  formatNumber(options: string, value: string): string;
  segment(text: string, granularity: string): number[];
  changeCase(text: string, locale: string, upper: boolean): string;
  reword(message: string): string | undefined;
  noteRace(): void;
  noteReadAsMcp(): void;
  callee(line: number, column: number): string | undefined;
  locate(line: number, column: number): string | undefined;
  elapsed(): number;
  print(text: string): void;
  peek(promise: Promise<unknown>): [state: "pending" | "fulfilled" | "rejected", result: unknown];
  digest(algorithm: string, data: Uint8Array): Uint8Array<ArrayBuffer> | undefined;
  hmac(algorithm: string, key: Uint8Array, data: Uint8Array): Uint8Array<ArrayBuffer>;
  randomBytes(count: number): Uint8Array<ArrayBuffer>;
  encodeUtf8(text: string): Uint8Array<ArrayBuffer>;
  encodingName(label: string): string | undefined;
  decode(bytes: Uint8Array, decoder: Decoder, isLast: boolean): string | undefined;
  parseUrl(input: string, base?: string): string[] | undefined;
  changeUrl(href: string, part: string, value: string): string[] | undefined;
  parseQuery(query: string): [string, string][];
  formatQuery(pairs: [string, string][]): string;
  require(name: string): Record<string, unknown>;
  reuseFinishedCalls(): void;
  bytesFormat(tool: number, path: string): "base64" | "base64url" | "";
  madeOfNaN(text: string): string;
  learnText(tool: number, parsed: unknown): void;
  parseCsv(text: string, hasHeader: boolean, delimiter: number): unknown[];
  writeCsv(rows: string[][], delimiter: number): string;
  parseYaml(text: string): unknown[];
  writeYaml(json: string): string;
  zlib(method: string, data: Uint8Array, level: number): Uint8Array<ArrayBuffer>;
  parseDocument(number: number, text: string, isXml: boolean): void;
  dropDocument(number: number): void;
  describeNode(address: NodeAddress): [type: number, prefix: string | undefined, name: string, namespace: string, attributes: [string, string][]];
  relatives(address: NodeAddress, relation: Relation): number[];
  select(address: NodeAddress, selector: string, among: Among): number[];
  nodeText(address: NodeAddress): string;
  nodeHtml(address: NodeAddress, isInner: boolean): string;
  removeNode(address: NodeAddress): void;
}

type NodeAddress = [document: number, node: number];
type Relation = "parent" | "children" | "next" | "previous";
type Among = "all" | "first" | "self" | "closest";

interface LazyModules {
  "formats/csv.js": typeof import("./formats/csv.js");
  "formats/dom.js": typeof import("./formats/dom.js");
  "formats/yaml.js": typeof import("./formats/yaml.js");
  "inputs.js": typeof import("./inputs.js");
  "require.js": typeof import("./require.js");
  "settled.js": typeof import("./settled.js");
  "web/abort.js": typeof import("./web/abort.js");
  "web/buffer.js": typeof import("./web/buffer.js");
  "web/clone.js": typeof import("./web/clone.js");
  "web/console.js": typeof import("./web/console.js");
  "web/crypto.js": typeof import("./web/crypto.js");
  "web/encoding.js": typeof import("./web/encoding.js");
  "web/inspect.js": typeof import("./web/inspect.js");
  "web/table.js": typeof import("./web/table.js");
  "web/url.js": typeof import("./web/url.js");
  "intl/index.js": typeof import("./intl/index.js");
  "intl/dates.js": typeof import("./intl/dates.js");
  "intl/numbers.js": typeof import("./intl/numbers.js");
  "intl/text.js": typeof import("./intl/text.js");
}

/** What a script passed, which may be anything. */
type Options = Record<string, any>;
type Locales = string | object | undefined;

interface Part {
  type: string;
  value: string;
}

interface DescribedLocale {
  tag: string;
  baseName: string;
  hasData: boolean;
}

interface ImportMeta {
  host: Host;
}

interface CallSite {
  isNative(): boolean;
  isConstructor(): boolean;
  getFunction(): unknown;
  getFileName(): string | null;
  getFunctionName(): string | null;
  getLineNumber(): number;
  getColumnNumber(): number;
}

interface ErrorConstructor {
  prepareStackTrace?: (error: object, sites: CallSite[]) => unknown;
  captureStackTrace(target: object, above?: unknown): void;
  stackTraceLimit: number;
}

/** Rust keeps the state of a stream under its `id`. */
interface Decoder {
  id: number;
  encoding: string;
  fatal: boolean;
  ignoreBOM: boolean;
}

/** QuickJS has these, and TypeScript's libraries for the language do not. */
declare class DOMException extends Error {
  constructor(message?: string, name?: string);
}

interface Uint8Array {
  toBase64(options?: { alphabet?: "base64url"; omitPadding?: boolean }): string;
  toHex(): string;
}

interface Uint8ArrayConstructor {
  fromBase64(text: string): Uint8Array<ArrayBuffer>;
  fromHex(text: string): Uint8Array<ArrayBuffer>;
}

declare function setTimeout(callback: () => void, millis: number): number;
