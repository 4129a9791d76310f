import type { Call, Media } from "./result.js";

/** What a script may use. The host lowers a value that is above its own maximum. */
export interface Limits {
  memoryBytes?: number;
  cpuTimeMs?: number;
  wallTimeMs?: number;
  outputBytes?: number;
  pendingCalls?: number;
  pendingBytes?: number;
  storeBytes?: number;
  openCells?: number;
  concurrentCalls?: number;
  toolCalls?: number;
}

/** Decides about calls to MCP tools that match `tools` and, if it is given, the CEL condition `when`. */
export interface Rule {
  tools: string;
  when?: string;
  then: "allow" | "ask" | "deny";
}

/** The paths of PEM files: the authority to trust in place of the usual ones, and a client certificate with its key. */
export interface Tls {
  ca?: string;
  cert?: string;
  key?: string;
}

export interface HostOptions {
  /** The URL of a running host. Without it, a private host is started. */
  server?: string;
  token?: string;
  tls?: Tls;
  /** Sent with every request, for a proxy in front of the host. */
  headers?: Record<string, string>;
  /** Definitions by name, or the path of the JSON file that has them. With `server`, the names of its MCP servers. */
  mcpServers?: Record<string, object> | string | string[];
  rules?: Rule[];
  /** The values for `${credential:NAME}` in the headers of MCP servers. */
  credentials?: Record<string, string>;
  /** The SQLite file or `postgres://` URL in which the private host keeps paused scripts. */
  ledger?: string;
  /** Further flags for the private host's `cellhost serve`. */
  hostArgs?: string[];
}

export interface Options extends HostOptions {
  limits?: Limits;
  /** What scripts can load() from the start. */
  store?: Record<string, unknown>;
  /** What scripts can import: the source of one ES module for each name. */
  modules?: Record<string, string>;
  maxOutputTokens?: number;
  maxDescriptionTokens?: number;
}

/** A value is missing if the user lacks that credential. */
export type Credentials = Record<string, string | null | undefined>;

export interface RunOptions {
  /** Names a store in the ledger, which the script gets in place of the client's. */
  session?: string;
  /** Added to the client's, for this request. */
  credentials?: Credentials;
  /** Aborting it stops the script and aborts the signals of its tools. */
  signal?: AbortSignal;
  /** Gets each printed item as it comes. If it returns a promise, the next item waits for that. */
  onOutput?: (item: string | Media) => unknown;
  onCall?: (call: Call) => unknown;
}

const PRIVATE_HOST_OPTIONS = ["rules", "ledger", "hostArgs"];
export const HOST_OPTIONS = ["server", "token", "tls", "headers", "mcpServers", "credentials", ...PRIVATE_HOST_OPTIONS];
export const OPTIONS = [...HOST_OPTIONS, "limits", "store", "modules", "maxOutputTokens", "maxDescriptionTokens"];

/** Refuses a misspelt option, because one such as `rules` must not be dropped in silence. */
export function checkNames(given: object, known: string[]): void {
  const unknown = Object.keys(given).find((name) => !known.includes(name));
  if (unknown) throw new TypeError(`unknown option "${unknown}"; the options are ${known.join(", ")}`);
}
