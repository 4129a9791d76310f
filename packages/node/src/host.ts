// A private host: a child process, on a socket that only this user can reach.

import { spawn, type ChildProcessWithoutNullStreams } from "node:child_process";
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import type { Socket } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { debuglog } from "node:util";

import { StartError, warn } from "./errors.js";
import type { HostOptions } from "./options.js";

const START_MS = 60_000;
const STOP_MS = 5_000;
const debug = debuglog("cellhost");

export function findBinary(): string {
  if (process.env.CELLHOST_BINARY) return process.env.CELLHOST_BINARY;
  // This code may be in a bundle, and one for CommonJS has no `import.meta`.
  const here = import.meta.url ? fileURLToPath(import.meta.url) : __filename;
  const byName = (createRequire(here).resolve.paths("cellhost") ?? []).map((folder) => join(folder, "cellhost"));
  const packages = [join(here, "../.."), ...byName].filter((folder) =>
    existsSync(join(folder, "dist/generated/cellhost")),
  );
  if (!packages[0]) {
    throw new StartError("This bundle cannot find node_modules/cellhost, so set CELLHOST_BINARY to the binary's path.");
  }
  const packed = join(packages[0], `bin/${process.platform}-${process.arch}/cellhost`);
  if (existsSync(packed)) return packed;
  throw new StartError(
    "This package has no cellhost binary for your system, so start the container with " +
      '`docker compose -f deploy/compose.yaml up` and pass server: "http://127.0.0.1:50051" and its token.',
  );
}

export class PrivateHost {
  readonly url: Promise<string>;
  readonly ended: Promise<void>;
  isRunning = true;
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #lastLines: string[] = [];

  constructor({ mcpServers, rules, ledger, hostArgs = [] }: HostOptions) {
    // Those variables are meant for a shared host, and would give this one its ports and tokens.
    const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith("CELLHOST_")));
    env.CELLHOST_LOG = "warn";
    // A URL may hold a password, and every user can read a command line.
    if (ledger) env.CELLHOST_LEDGER = ledger;
    // Detached, because Ctrl-C is for the program, which may catch it and go on.
    this.#child = spawn(findBinary(), ["private-host", String(process.pid), ...hostArgs], { env, detached: true });
    this.#child.stdin.on("error", (error) => this.#log(error.message)).end(JSON.stringify({ mcpServers, rules }));
    createInterface(this.#child.stderr).on("line", (line) => this.#log(line));
    this.ended = new Promise<void>((resolve) => {
      this.#child.on("exit", () => resolve()).on("error", (error) => resolve(this.#log(error.message)));
    }).then(() => void (this.isRunning = false));
    this.url = this.#awaitUrl();
  }

  async #awaitUrl(): Promise<string> {
    const child = this.#child;
    const watchdog = setTimeout(() => child.kill("SIGKILL"), START_MS);
    const url = await new Promise<string>((resolve) => {
      createInterface(child.stdout).once("line", resolve);
      child.once("close", () => resolve(""));
    });
    clearTimeout(watchdog);
    if (!url) throw new StartError(["the host did not start", ...this.#lastLines].join("\n"));
    // An idle host does not keep the program running. It ends by itself when the program does.
    for (const handle of [child, child.stdout as Socket, child.stderr as Socket]) handle.unref();
    return url;
  }

  #log(line: string): void {
    if (this.#lastLines.push(line) > 20) this.#lastLines.shift();
    if (/^\S*\s+(WARN|ERROR)\s/.test(line)) warn(line);
    else debug("%s", line);
  }

  async stop(): Promise<void> {
    const watchdog = setTimeout(() => this.#child.kill("SIGKILL"), STOP_MS);
    this.#child.ref();
    this.#child.kill();
    await this.ended;
    clearTimeout(watchdog);
  }
}
