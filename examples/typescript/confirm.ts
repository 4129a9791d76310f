import { createInterface } from "node:readline/promises";

/** Asks at the terminal whether a call may be made. */
export async function confirm(name: string | undefined, input: unknown): Promise<boolean> {
  const terminal = createInterface(process.stdin, process.stdout);
  const answer = await terminal.question(`Allow ${name} ${JSON.stringify(input)}? `);
  terminal.close();
  return answer === "y";
}
