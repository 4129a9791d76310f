// A private host: `cellhost serve` as a child process, on a socket that only this user can reach.

import { spawn, type ChildProcessByStdio } from "node:child_process";
import { existsSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import type { Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import type { Readable } from "node:stream";
import { fileURLToPath } from "node:url";
import { debuglog } from "node:util";

import { StartError, warn } from "./errors.js";
import type { HostOptions, Rule } from "./options.js";

const START_MS = 60_000;
const STOP_MS = 5_000;
const debug = debuglog("cellhost");

export function findBinary(): string {
  const packed = fileURLToPath(new URL(`../bin/${process.platform}-${process.arch}/cellhost`, import.meta.url));
  if (process.env.CELLHOST_BINARY || existsSync(packed)) return process.env.CELLHOST_BINARY || packed;
  throw new StartError(
    "This package has no cellhost binary for your system, so start the container with " +
      '`docker compose -f deploy/compose.yaml up` and pass server: "http://127.0.0.1:50051" and its token.',
  );
}

export class PrivateHost {
  readonly url: string;
  readonly ready: Promise<void>;
  /** Resolves when the process has ended and its folder is gone. */
  readonly ended: Promise<void>;
  isRunning = true;
  readonly #child: ChildProcessByStdio<null, Readable, Readable>;
  readonly #lastLines: string[] = [];

  constructor(options: HostOptions) {
    const binary = findBinary();
    // A socket's whole path must fit in 108 bytes, and should need no escapes in a URL.
    const folder = mkdtempSync(join(/^[\w/.-]{1,70}$/.test(tmpdir()) ? tmpdir() : "/tmp", "cellhost-"));
    this.url = `grpc+unix://${folder}/socket`;
    const args = ["serve", "--listen", this.url, "--parent-pid", String(process.pid), ...(options.hostArgs ?? [])];
    if (typeof options.mcpServers === "string") args.push("--mcp-config", options.mcpServers);
    const files = Object.entries(configuration(options)).map(([flag, text]) => {
      const file = join(folder, flag);
      writeFileSync(file, text);
      args.push(`--${flag}`, file);
      return file;
    });
    // Those variables are meant for a shared host, and would give this one its ports and tokens.
    const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith("CELLHOST_")));
    env.CELLHOST_LOG = "warn";
    // A URL may hold a password, and every user can read a command line.
    if (options.ledger) env.CELLHOST_LEDGER = options.ledger;
    // Detached, because Ctrl-C is for the program, which may catch it and go on.
    this.#child = spawn(binary, args, { env, detached: true, stdio: ["ignore", "pipe", "pipe"] });
    createInterface(this.#child.stderr).on("line", (line) => this.#log(line));
    this.ended = new Promise<void>((resolve) => {
      this.#child.on("exit", () => resolve()).on("error", (error) => resolve(this.#log(error.message)));
    }).then(() => {
      this.isRunning = false;
      rmSync(folder, { recursive: true, force: true });
    });
    // The files may hold secrets, and the host removes the folder at its end only if nothing else is in it.
    this.ready = this.#awaitReady().then(() => files.forEach((file) => rmSync(file, { force: true })));
  }

  async #awaitReady(): Promise<void> {
    const child = this.#child;
    const watchdog = setTimeout(() => child.kill("SIGKILL"), START_MS);
    const isReady = await new Promise((resolve) => {
      child.stdout.once("data", () => resolve(true));
      child.once("close", () => resolve(false));
    });
    clearTimeout(watchdog);
    if (!isReady) throw new StartError(["the host did not start", ...this.#lastLines].join("\n"));
    // An idle host does not keep the program running. It ends by itself when the program does.
    for (const handle of [child, child.stdout as Socket, child.stderr as Socket]) handle.unref();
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

/** The contents of the host's files, by the flag that names each. */
function configuration({ mcpServers, rules }: HostOptions): Record<string, string> {
  const hasDefinitions = typeof mcpServers === "object" && !Array.isArray(mcpServers);
  return {
    ...(hasDefinitions && { "mcp-config": JSON.stringify({ mcpServers }) }),
    ...(rules?.length && { config: rules.map(toml).join("") }),
  };
}

function toml(rule: Rule): string {
  // A JSON string is a TOML string, except that TOML wants this one character escaped too.
  const quote = (value: unknown) => JSON.stringify(value).replaceAll("\x7f", "\\u007f");
  const given = Object.entries(rule).filter(([, value]) => value !== undefined);
  return `[[rules]]\n${given.map(([key, value]) => `${quote(key)} = ${quote(value)}\n`).join("")}`;
}
