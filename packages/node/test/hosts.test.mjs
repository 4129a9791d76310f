import assert from "node:assert/strict";
import { execFileSync, spawn, spawnSync } from "node:child_process";
import { once } from "node:events";
import { copyFileSync, mkdtempSync, readdirSync, statSync, watch, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { buildSync } from "esbuild";
import { CodeMode, ConnectionLost, NotAllowed, StartError } from "cellhost";

import { firstLine, hostOf, peer, scratch, serve } from "./support.mjs";

const PROGRAM = `import { CodeMode } from "cellhost";
  const code = await CodeMode.start();
  console.log((await code.run("await new Promise(done => setTimeout(done, 50, 1))")).text);
  process.stdin.resume();`;

for (const ending of ["ends by itself", "is killed"]) {
  test(`the private host ends with a program that does not close it and ${ending}`, async (t) => {
    const folder = scratch(t);
    const program = spawn(process.execPath, ["--input-type=module", "--eval", PROGRAM], {
      env: { ...process.env, TMPDIR: folder },
    });
    assert.equal(await firstLine(program), "1");
    assert.equal(statSync(join(folder, readdirSync(folder)[0])).mode & 0o777, 0o700);
    const watcher = watch(folder);
    if (ending === "is killed") program.kill("SIGKILL");
    program.stdin.end();
    await Promise.all([once(program, "exit"), once(watcher, "change")]);
    watcher.close();
    assert.deepEqual(readdirSync(folder), []);
  });
}

test("a host that dies is started again with the store", async () => {
  const kill = () => process.kill(hostOf(process.pid), "SIGKILL");
  const crash = { execute: (_, { signal }) => (kill(), once(signal, "abort")) };
  const code = await CodeMode.start({ tools: { crash }, store: { n: 1 } });
  for (const expected of ["2", "3", "4"]) {
    assert.equal((await code.run("store('n', load('n') + 1); load('n')")).text, expected);
    kill();
  }
  await assert.rejects(code.run("await tools.crash()"), ConnectionLost);
  assert.equal((await code.run("load('n')")).text, "4");
  await code.close();
  await assert.rejects(code.run("1"), /closed/);
});

test("a host that cannot start says why", async () => {
  await assert.rejects(CodeMode.start({ rules: [{ tools: "*", when: "((", then: "allow" }] }), {
    constructor: StartError,
    message: /when/,
  });
});

test("a server with TLS takes a token or a certificate", async (t) => {
  const folder = scratch(t);
  const [token, file] = ["a".repeat(32), (name) => join(folder, name)];
  execFileSync(peer("make-certificates"), [folder]);
  writeFileSync(file("tokens"), `me ${token}`);
  const files = {
    "token-file": "tokens",
    "tls-cert": "server.pem",
    "tls-key": "server.key",
    "tls-client-ca": "ca.pem",
  };
  const { port, stop } = await serve(...Object.entries(files).map(([flag, name]) => `--${flag}=${file(name)}`));
  t.after(stop);
  const [server, ca] = [`https://localhost:${port}`, file("ca.pem")];
  for (const identity of [{ tls: { ca }, token }, { tls: { ca, cert: file("client.pem"), key: file("client.key") } }]) {
    assert.equal((await (await CodeMode.start({ server, ...identity })).run("1")).text, "1");
  }
  await assert.rejects(CodeMode.start({ server, tls: { ca }, token: "b" }), { constructor: NotAllowed, reason: /\w/ });
  await assert.rejects(CodeMode.start({ server, token }), ConnectionLost);
});

test("a client that is dropped gives up its host", (t) => {
  const folder = scratch(t);
  const program = `import { CodeMode } from "cellhost";
    import { readdirSync } from "node:fs";
    await (async () => (await CodeMode.start()).run("1"))();
    while (readdirSync(process.env.TMPDIR).length) await new Promise((done) => setTimeout(done, 10, gc()));`;
  const options = { env: { ...process.env, TMPDIR: folder }, timeout: 30_000 };
  assert.equal(
    spawnSync(process.execPath, ["--expose-gc", "--input-type=module", "--eval", program], options).status,
    0,
  );
});

test("a proxy does not capture a host on this machine", async (t) => {
  const { port, stop } = await serve();
  t.after(stop);
  const program = `import { CodeMode } from "cellhost";
    console.log((await (await CodeMode.start({ server: "http://127.0.0.1:${port}" })).run("6 * 7")).text);`;
  // The host itself stands in for a proxy that cannot reach it.
  const env = { http_proxy: `http://127.0.0.1:${port}`, NODE_USE_ENV_PROXY: "1" };
  const output = execFileSync(process.execPath, ["--input-type=module", "--eval", program], { env, encoding: "utf8" });
  assert.equal(output, "42\n");
});

for (const [format, name] of Object.entries({ esm: "app.mjs", cjs: "app.cjs" })) {
  test(`a bundle for ${format} finds the binary, or names the setting that it needs`, (t) => {
    const contents = `import { CodeMode } from "cellhost";
      CodeMode.start().then((code) => code.run("6 * 7")).then(({ text }) => console.log(text));`;
    const [outfile, moved] = [join(mkdtempSync("bundle-"), name), join(scratch(t), name)];
    buildSync({ stdin: { contents, resolveDir: "." }, bundle: true, platform: "node", format, outfile });
    copyFileSync(outfile, moved);
    const run = (file, env) => spawnSync(process.execPath, [file], { encoding: "utf8", env });
    const CELLHOST_BINARY = `node_modules/cellhost/bin/${process.platform}-${process.arch}/cellhost`;
    assert.deepEqual([run(outfile).stdout, run(moved, { CELLHOST_BINARY }).stdout], ["42\n", "42\n"]);
    assert.match(run(moved).stderr, /set CELLHOST_BINARY/);
  });
}
