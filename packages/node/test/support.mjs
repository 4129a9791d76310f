import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
export const SHOW_IMAGE = `image("data:image/png;base64,${PIXEL}")`;

/** The tests run in a project that has installed the package, with `peers` copied beside them. */
export const peer = (name) => fileURLToPath(new URL(`../peers/${name}`, import.meta.url));

export function scratch(t) {
  const folder = mkdtempSync(join(tmpdir(), "t-"));
  t.after(() => rmSync(folder, { recursive: true, force: true, maxRetries: 5 }));
  return folder;
}

export async function firstLine(child) {
  return String((await once(child.stdout, "data"))[0]).trim();
}

/** A host that the package did not start, by the command that the package installed. */
export async function serve(...flags) {
  const args = ["serve", "--log=error", "--listen=grpc://127.0.0.1:0", "--shutdown-grace=1ms", ...flags];
  const host = spawn("node_modules/.bin/cellhost", args, { stdio: ["ignore", "pipe", "inherit"] });
  return { port: Number((await firstLine(host)).split(":").at(-1)), stop: () => (host.kill(), once(host, "exit")) };
}

export function hostOf(parent) {
  return Number(execFileSync("pgrep", ["-n", "-P", String(parent), "-f", "private-host"]));
}

export function billing(t) {
  const file = join(scratch(t), "calls");
  writeFileSync(file, "");
  return {
    mcpServers: { billing: { command: "python3", args: [peer("mcp_server.py"), file] } },
    calls: () => readFileSync(file, "utf8").split("\n").filter(Boolean),
  };
}

export function latch() {
  let open;
  const opened = new Promise((resolve) => (open = resolve));
  return { open, opened };
}
