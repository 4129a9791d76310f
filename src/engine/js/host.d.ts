/** The Rust functions that the host's own modules may call. */
interface Host {
  load<Name extends keyof LazyModules>(name: Name): LazyModules[Name];
  now(): number;
  call(tool: number, input: unknown): Promise<unknown>;
  listTools(): object[];
  contentBlock(block: unknown): void;
  traceHook(error: unknown, sites: CallSite[]): unknown;
  reword(message: string, line: number, column: number): string;
}

interface LazyModules {
  "settled.js": typeof import("./settled.js");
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
