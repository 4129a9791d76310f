/** The Rust functions that the host's own modules may call. */
interface Host {
  load<Name extends keyof LazyModules>(name: Name): LazyModules[Name];
  now(): number;
  call(tool: number, input: unknown): Promise<unknown>;
  listTools(): object[];
  contentBlock(block: unknown): void;
  traceHook(error: unknown, sites: CallSite[]): unknown;
  parseDate(text: string): [year: number, month: number, day: number, millis: number, offsetMinutes?: number] | undefined;
  defaultLocale: string;
  defaultZone: string | undefined;
  icu(request: string): any;
  compare(options: string, left: string, right: string): number;
  segment(text: string, granularity: string): number[];
  changeCase(text: string, locale: string, upper: boolean): string;
  reword(message: string): string | undefined;
  callees(line: number, column: number): string[];
}

interface LazyModules {
  "settled.js": typeof import("./settled.js");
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
