//! What cellhost adds to a turn and to each event, over speaking to the app-server directly.
//!
//! `CODEX=/path/to/codex cargo bench --bench turns`. With `LEDGER=postgres://…`, the hosts use that database.
//! A further argument picks the benchmarks that have it in their name.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a benchmark fails by panicking")]

#[allow(dead_code, unused_imports, reason = "shared with the tests")]
#[path = "../tests/it/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use cellhost::client::{Prompt, Tool, Transcript};
use futures_util::future::LocalBoxFuture;
use serde_json::{Value, json};
use support::{
    Files, Server,
    codex::{AppServer, Codex},
    fake::Fake,
    median,
    turns::{Events, prompt, result_of, script},
    v1,
};

const TURNS: usize = 60;
const HISTORY: usize = 100;
const EVENTS: usize = 2000;
const CALLERS: usize = 10;
const CONVERSATIONS: usize = 200;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let wanted = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    let all: [(_, LocalBoxFuture<'_, ()>); 6] = [
        ("whole turns", Box::pin(whole_turns())),
        ("calls", Box::pin(calls())),
        ("moves", Box::pin(moves())),
        ("many conversations", Box::pin(many_conversations())),
        ("copies", Box::pin(copies())),
        ("single events", Box::pin(single_events())),
    ];
    for (_, benchmark) in all.into_iter().filter(|(name, _)| name.contains(&wanted)) {
        benchmark.await;
    }
}

/// Two hosts, each with a home of its own, on one ledger.
struct Pair {
    hosts: [Server; 2],
    /// New for each run, since PostgreSQL outlives it.
    key: String,
    _homes: ([Codex; 2], Files),
}

impl Pair {
    async fn start() -> Self {
        let (codex, files) = (Codex::set_up().await, Files::new());
        let (homes, ledger) =
            ([codex.sibling(), codex], std::env::var("LEDGER").unwrap_or_else(|_| files.path("ledger")));
        let hosts = [homes[0].host(&["--ledger", &ledger]).await, homes[1].host(&["--ledger", &ledger]).await];
        Self { hosts, key: uuid::Uuid::new_v4().to_string(), _homes: (homes, files) }
    }
}

/// Codex alone, with a thread that is set up as cellhost sets one up.
async fn direct_thread(codex: &Codex, tools: Value) -> (AppServer, Value) {
    let mut direct = AppServer::start(codex, &codex.program, &[]).await;
    let features =
        ["features.shell_tool", "features.view_image", "features.goals", "features.multi_agent", "agents.enabled"];
    let config: serde_json::Map<_, _> = features.into_iter().map(|name| (name.into(), false.into())).collect();
    let settings = json!({ "cwd": "/", "sandbox": "read-only", "approvalPolicy": "never", "config": config, "dynamicTools": tools });
    let thread = direct.request("thread/start", settings).await["thread"]["id"].take();
    (direct, thread)
}

/// A script's calls to a tool of the caller's that has a schema and may write. Codex alone runs it on its own host.
async fn calls() {
    let schema = json!({ "type": "object", "properties": { "word": { "type": "string" } }, "required": ["word"] });
    let (theirs, pair) = (Codex::set_up().await, Pair::start().await);
    let (mut direct, thread) =
        direct_thread(&theirs, json!([{ "name": "shout", "description": "", "inputSchema": schema }])).await;
    let tool =
        Tool::new(
            "shout",
            |call| async move { Ok(call.input.unwrap()["word"].as_str().unwrap().to_uppercase().into()) },
        );
    let (client, tool) = (pair.hosts[0].client().await, tool.input_schema(&schema));
    for (what, source) in [
        ("in a row", "let last; for (let n = 0; n < 200; n++) last = await tools.shout({ word: 'a' + n }); text(last)"),
        (
            "at once",
            "text((await Promise.all(Array.from({ length: 200 }, (_, n) => tools.shout({ word: 'a' + n })))).pop())",
        ),
    ] {
        let mut times: [Vec<Duration>; 2] = Default::default();
        for serial in 0..15 {
            let (steps, began) = (json!([{ "exec": format!("{source} // {serial}") }]), Instant::now());
            assert!(direct.turn(&thread, steps.clone()).await.contains("A199"));
            times[0].push(began.elapsed());
            let began = Instant::now();
            assert!(
                result_of(&client, script(steps).conversation(&pair.key).tool(tool.clone()))
                    .await
                    .text
                    .contains("A199")
            );
            times[1].push(began.elapsed());
        }
        let [alone, ours] = times.map(median);
        println!(
            "a turn with 200 calls {what}: {alone:.0} ms directly, and {:.2} times that through cellhost",
            ours / alone
        );
    }
}

/// What a turn costs more if another host has had the turn before it.
async fn moves() {
    let pair = Pair::start().await;
    let clients = [pair.hosts[0].client().await, pair.hosts[1].client().await];
    let mut serial = 0;
    let mut timed_turn = async |host: usize, key: &str| {
        serial += 1;
        let (steps, began) = (json!([{ "say": format!("{serial} {}", "word ".repeat(200)) }]), Instant::now());
        assert!(result_of(&clients[host], script(steps).conversation(key)).await.text.starts_with(&serial.to_string()));
        began.elapsed()
    };
    for _ in 0..HISTORY {
        timed_turn(0, &pair.key).await;
    }
    let mut times: [Vec<Duration>; 3] = Default::default();
    for round in 0..7 {
        // No host has a fork's file yet.
        let key = format!("{} {round}", pair.key);
        clients[0].fork_conversation(&pair.key, &key, None).await.unwrap();
        timed_turn(0, &key).await;
        for (host, times) in [1, 1, 0].into_iter().zip(&mut times) {
            times.push(timed_turn(host, &key).await);
        }
    }
    let [new, warm, back] = times.map(median);
    println!(
        "after {HISTORY} turns, a move to a new host: {:+.0} ms; back to an earlier one: {:+.0} ms",
        new - warm,
        back - warm
    );
}

/// The CPU time of the server alone, since Codex and the model are what keep the machine busy.
async fn many_conversations() {
    const ROUNDS: usize = 3;
    let (codex, files) = (Codex::set_up().await, Files::new());
    let tokens = files.write("tokens", (0..CALLERS).map(|name| format!("{name} {name}\n")).collect::<String>());
    let host = codex.host(&["--token-file", &tokens, "--audit-log", &files.path("audit")]).await;
    let clients =
        futures_util::future::join_all((0..CALLERS).map(async |name| host.client_with(&name.to_string()).await)).await;
    let cpu_time = || cellhost_sandbox::kernel::cpu_time(host.pid).unwrap();
    for (round, what) in (0..ROUNDS).zip(["a first turn", "a later turn", "a turn with a script and a call"]) {
        let (began, used) = (Instant::now(), cpu_time());
        let turns = (0..CONVERSATIONS).map(async |serial| {
            let tool = Tool::new("t", |_| async { Ok(json!("answer")) });
            let tool = tool.input_schema(&json!({ "type": "object", "required": ["n"] }));
            let step = if round + 1 < ROUNDS {
                json!({ "say": "answer", "n": round })
            } else {
                json!({ "exec": "text(await tools.t({n: 1}))" })
            };
            let prompt =
                script(json!([step])).conversation(serial.to_string()).request_id(round.to_string()).tool(tool);
            let result = clients[serial % CALLERS].run_turn(prompt).await.unwrap().finish().await.unwrap();
            assert!(result.text.contains("answer"), "{result:?}");
        });
        futures_util::future::join_all(turns).await;
        let each = (cpu_time() - used).as_secs_f64() * 1e3 / CONVERSATIONS as f64;
        println!(
            "{CONVERSATIONS} at once, {what}: {:.1?} in all, {each:.1} ms of the server's CPU each",
            began.elapsed()
        );
    }
}

/// What the copy of a history costs.
async fn copies() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let turn =
        |serial: usize| script(json!([{ "say": format!("{serial} {}", "word ".repeat(200)) }])).conversation("k");
    for serial in 0..HISTORY {
        result_of(&client, turn(serial).request_id(serial.to_string())).await;
    }
    let mut times: [Vec<Duration>; 4] = Default::default();
    for serial in HISTORY..HISTORY + 5 {
        let changed: Prompt = turn(2 * serial).instructions(serial.to_string()).update_if_changed();
        let mut began = Instant::now();
        let mut lap = |kind: usize| times[kind].push(std::mem::replace(&mut began, Instant::now()).elapsed());
        result_of(&client, turn(serial)).await;
        lap(0);
        result_of(&client, changed).await;
        lap(1);
        client.fork_conversation("k", serial.to_string(), None).await.unwrap();
        lap(2);
        client.list_items(Transcript::of("k")).await.unwrap();
        lap(3);
    }
    let [plain, changed, fork, page] = times.map(median);
    println!(
        "after {HISTORY} turns, a change: {:+.0} ms; a fork: {fork:.0} ms; a page of items: {page:.0} ms",
        changed - plain
    );
}

/// Real Codex and the mock model. The three kinds take turns, so that drift falls on all alike.
async fn whole_turns() {
    let (theirs, pair) = (Codex::set_up().await, Pair::start().await);
    let ((mut direct, thread), mut agents) = (direct_thread(&theirs, json!([])).await, pair.hosts[0].agents().await);
    let mut times: [Vec<Duration>; 3] = Default::default();
    for serial in 0..TURNS {
        let steps = json!([{ "say": serial.to_string() }]);
        let began = Instant::now();
        direct.turn(&thread, steps.clone()).await;
        times[0].push(began.elapsed());
        let recorded =
            v1::RunTurnRequest { request_id: serial.to_string(), ..prompt(&format!("{} with ids", pair.key), &steps) };
        for (request, times) in [prompt(&pair.key, &steps), recorded].into_iter().zip(&mut times[1..]) {
            let began = Instant::now();
            let result = Events::new(agents.run_turn(request).await.unwrap().into_inner()).result().await;
            times.push(began.elapsed());
            assert_eq!(result.text, serial.to_string());
        }
    }
    let [direct, plain, recorded] = times.map(median);
    println!("a turn, directly: {direct:.1} ms");
    println!("through cellhost: {:+.1} ms; with a request_id: {:+.1} ms", plain - direct, recorded - direct);
}

/// A scripted app-server, since only there is it known when an event was written. The figure is the whole
/// way from that write to the caller, so what cellhost adds is less.
async fn single_events() {
    let mut fake = Fake::start().await;
    let host = fake.host(&[]).await;
    let naming = async {
        let start = fake.expect("turn/start").await;
        fake.name_turn(&start, "U");
    };
    let mut events = tokio::join!(host.run_turn(prompt("", "hi")), naming).0.unwrap();
    let mut times = Vec::new();
    for _ in 0..EVENTS {
        let began = Instant::now();
        fake.notify("item/agentMessage/delta", "U", json!({ "itemId": "m", "delta": "word " }));
        events.next().await;
        times.push(began.elapsed());
    }
    println!("an event, from the app-server's write to the caller: {:.3} ms", median(times));
}
