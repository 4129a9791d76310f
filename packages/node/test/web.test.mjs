// Runs each web example on two workers, and talks to it with the class behind `useChat`.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { openSync, readFileSync } from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";

import { AbstractChat, DefaultChatTransport } from "ai";

import { firstLine, peer, scratch } from "./support.mjs";

const EXAMPLES = {
  FastAPI: (port) => ["uvicorn", ["--app-dir=python", `--port=${port}`, "--no-access-log", "web_app:app"]],
  Node: (port) => [process.execPath, ["web-app.ts", port]],
};

class Tab extends AbstractChat {
  constructor(user, messages, url) {
    const state = {
      status: "ready",
      messages: structuredClone(messages),
      pushMessage: (message) => state.messages.push(message),
      popMessage: () => state.messages.pop(),
      replaceMessage: (index, message) => (state.messages[index] = message),
      snapshot: structuredClone,
    };
    const headers = { authorization: `Bearer ${user}-token` };
    super({ id: "1", state, transport: new DefaultChatTransport({ headers, fetch: (_, init) => fetch(url(), init) }) });
  }

  get waiting() {
    assert.ifError(this.error);
    return this.lastMessage.parts.filter(({ state }) => state === "approval-requested");
  }

  get text() {
    assert.ifError(this.error);
    return this.lastMessage.parts.findLast(({ type }) => type === "text").text;
  }

  run(source) {
    return this.sendMessage({ text: JSON.stringify([{ exec: source }]) });
  }

  async click(isApproved) {
    for (const { approval, input } of this.waiting) {
      await this.addToolApprovalResponse({ id: approval.id, approved: isApproved(input.call.input) });
    }
    await this.sendMessage();
  }
}

async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return port;
}

for (const [name, command] of Object.entries(EXAMPLES)) {
  test(`the ${name} example serves two users on two workers, through a restart and a double click`, async (t) => {
    const folder = scratch(t);
    const model = spawn("python3", [peer("model.py"), folder], { stdio: ["pipe", "pipe", "inherit"] });
    t.after(() => model.stdin.end());
    const openai = { OPENAI_BASE_URL: await firstLine(model), OPENAI_API_KEY: "none", OPENAI_MODEL: "mock" };
    const options = {
      env: { ...process.env, ...openai, XDG_STATE_HOME: folder },
      stdio: ["ignore", openSync(join(folder, "receipts"), "a"), "pipe"],
    };
    const receipts = () => readFileSync(join(folder, "receipts"), "utf8").match(/\$.*(?= for)/g) ?? [];
    const start = async () => {
      const port = await freePort();
      const child = spawn(...command(port), options);
      t.after(() => child.kill("SIGKILL"));
      const log = createInterface(child.stderr);
      await new Promise((ready) => log.on("line", (line) => /listening|running on/.test(line) && ready()));
      return { child, url: `http://127.0.0.1:${port}/api/chat` };
    };
    let workers = await Promise.all([start(), start()]);
    const open = (user, messages = []) => new Tab(user, messages, () => workers.reverse()[0].url);
    const [ann, bob] = [open("ann"), open("bob")];

    await Promise.all([ann.run("store('mine', 'of ann'); text('stored')"), bob.run("store('mine', 'of bob')")]);
    const streamed = ann.lastMessage.parts.find(({ type }) => type === "data-script_output");
    assert.ok(name === "Node" || streamed.data.text === "stored");
    const source = `const pay = amount => tools.refund({order: 1, amount}).catch(() => 'no');
      text(load('mine'), ...(await Promise.all([pay(1), pay(2)]))); text(await pay(9000))`;
    await Promise.all([ann.run(source), bob.run(source)]);
    const shown = ann.waiting.map(({ input: { call } }) => `${call.name} ${call.input.amount}`);
    assert.deepEqual([shown.sort(), receipts()], [["refund 1", "refund 2"], []]);

    for (const { child } of workers) child.kill("SIGKILL");
    workers = await Promise.all([start(), start()]);
    const thief = open("bob", ann.messages);
    await thief.click(() => true);
    assert.deepEqual(receipts(), []);
    assert.match(thief.error?.message ?? thief.text, /another session/);

    const [twin, stale] = [open("ann", ann.messages), open("ann", ann.messages)];
    await Promise.all([ann, twin].map((tab) => tab.click(({ amount }) => amount === 1)));
    await stale.click(() => true);
    const asked = [ann, twin, stale].map((tab) => tab.waiting.map(({ input }) => input.call.input.amount));
    assert.deepEqual([asked, receipts()], [[[9000], [9000], [9000]], ["$1.00 to ann"]]);
    await twin.click(() => false);
    assert.equal(twin.text, "of ann refunded $1.00 to ann for order 1 no\nno");

    await bob.click(({ amount }) => amount === 2);
    await bob.click(() => true);
    assert.match(bob.text, /^of bob no refunded \$2.00 to bob.*\nrefunded \$9000.00 to bob/);
    await bob.run("load('mine')");
    assert.deepEqual([bob.text, receipts()], ["of bob", ["$1.00 to ann", "$2.00 to bob", "$9000.00 to bob"]]);

    // The model repeats the prompts, which shows that it has been asked.
    const talker = open("ann");
    await talker.run("await tools.refund({order: 2, amount: 3})");
    await talker.sendMessage({ text: "stop" });
    assert.deepEqual([talker.waiting, talker.text.slice(-5)], [[], "+stop"]);

    const generous = open("ann");
    await generous.run("for (const amount of [4, 5]) text(await tools.refund({order: 3, amount}))");
    const [{ approval, input }] = generous.waiting;
    if (name === "FastAPI") input.rest_of_script = true;
    await generous.addToolApprovalResponse({ id: approval.id, approved: true, reason: "for the rest of the script" });
    await generous.sendMessage();
    assert.deepEqual(receipts().slice(3), ["$4.00 to ann", "$5.00 to ann"]);
  });
}
