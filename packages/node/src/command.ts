#!/usr/bin/env node
// The `cellhost` command, which hands over to the binary that the package holds.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { constants } from "node:os";

import { findBinary } from "./host.js";

try {
  const child = spawn(findBinary(), process.argv.slice(2), { stdio: "inherit" });
  for (const signal of ["SIGHUP", "SIGINT", "SIGTERM"] as const) process.on(signal, () => child.kill(signal));
  const [status, signal] = (await once(child, "exit")) as [number, null] | [null, NodeJS.Signals];
  process.exitCode = signal ? 128 + constants.signals[signal] : status;
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
}
