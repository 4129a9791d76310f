//! Two hosts on one ledger, each with a scripted app-server: a turn is served wherever its requests land.

use rustix::process::Signal;
use serde_json::json;
use tonic::Code;

use crate::support::{
    Files, Server, assert_has, cellhost, default_ledger, eventually,
    fake::Fake,
    finish, soon,
    turns::{Events, prompt},
    v1::{self, run_turn_response::Event},
};

const SHORT_LEASE: &str = "--ledger-lease=3s";

struct Host {
    fake: Fake,
    server: Server,
}

impl Host {
    async fn start(flags: &[&str]) -> Self {
        let fake = Fake::start().await;
        Self { server: fake.host(flags).await, fake }
    }

    async fn run(&mut self, request: v1::RunTurnRequest, codex_id: &str) -> Events {
        tokio::join!(self.server.run_turn(request), self.fake.accept(codex_id)).0.unwrap()
    }

    /// Has Codex make a call, as it does for a script.
    fn call(&self, turn: &str, id: &str) {
        let item = json!({ "type": "dynamicToolCall", "id": id, "tool": "pay", "arguments": { "cents": 5 } });
        self.fake.notify("item/started", turn, json!({ "item": item }));
        self.fake.ask(id.into(), "item/tool/call", turn, json!({ "callId": id, "tool": "pay", "arguments": {} }));
    }
}

async fn two_hosts(flags: &[&str]) -> (Host, Host) {
    (Host::start(flags).await, Host::start(flags).await)
}

fn with_id(id: &str) -> v1::RunTurnRequest {
    v1::RunTurnRequest { request_id: id.into(), ..prompt("k", id) }
}

fn queued(id: &str) -> v1::RunTurnRequest {
    v1::RunTurnRequest { if_busy: v1::IfBusy::Queue.into(), ..with_id(id) }
}

#[tokio::test]
async fn another_host_watches_answers_steers_and_interrupts_a_turn() {
    check_turn_from_another_host(&[]).await;
}

pub async fn check_turn_from_another_host(flags: &[&str]) {
    let (mut a, b) = two_hosts(flags).await;
    let mut events = a.run(with_id("r"), "U").await;
    assert_eq!(b.server.run_turn(prompt("k", "other")).await.err().unwrap().code(), Code::Aborted);
    assert_eq!(b.server.describe("k").await.unwrap().running_turn_id, events.turn_id);

    a.call("U", "first");
    let first = events.call().await;
    a.server.complete_call(&events.turn_id, &first.invocation_id, "1").await.unwrap();
    a.fake.next().await;
    a.call("U", "second");
    let second = events.call().await;
    let mut watcher = b.server.watch_turn(&events.turn_id, 0).await;
    assert_eq!([watcher.call().await.closed, watcher.call().await.closed], [true, false]);
    b.server.complete_call(&events.turn_id, &second.invocation_id, "2").await.unwrap();
    assert_eq!(a.fake.next().await["result"]["structuredContent"], 2);
    let unknown = b.server.complete_call(&events.turn_id, &uuid::Uuid::nil().to_string(), "3").await;
    assert_eq!(unknown.unwrap_err().code(), Code::NotFound);

    let steering = v1::RunTurnRequest { if_busy: v1::IfBusy::Steer.into(), ..with_id("more") };
    let codex = async {
        let id = a.fake.expect("turn/steer").await["params"]["clientUserMessageId"].take();
        a.fake.notify("item/started", "U", json!({ "item": { "type": "userMessage", "clientId": id } }));
    };
    let joined = tokio::join!(b.server.run_turn(steering.clone()), codex).0.unwrap();
    let repeated = b.server.run_turn(steering).await.unwrap();
    b.server.interrupt_turn(&events.turn_id).await;
    a.fake.expect("turn/interrupt").await;
    a.fake.end("U", "interrupted");
    for reader in [events, watcher, joined, repeated] {
        assert_eq!(reader.ending().await, "CANCELED");
    }
}

#[tokio::test]
async fn a_watcher_that_stops_reading_holds_nobody_up() {
    let (mut a, b) = two_hosts(&[]).await;
    let running = a.run(with_id("r"), "U").await;
    let narrow = tonic::transport::Endpoint::new(b.server.url.clone()).unwrap().initial_stream_window_size(1000);
    let mut narrow = v1::agent_service_client::AgentServiceClient::new(narrow.connect().await.unwrap());
    let _stalled =
        narrow.watch_turn(v1::WatchTurnRequest { turn_id: running.turn_id.clone(), after_sequence: 0 }).await.unwrap();
    let mut watcher = b.server.watch_turn(&running.turn_id, 0).await;
    for _ in 0..10 {
        a.fake.notify("item/agentMessage/delta", "U", json!({ "itemId": "m", "delta": "x".repeat(2000) }));
        watcher.until(|event| matches!(event, Event::TextDelta(_)).then_some(())).await;
    }
}

#[tokio::test]
async fn a_watch_starts_at_any_sequence_on_any_host_also_after_a_restart() {
    let (mut a, b) = two_hosts(&[]).await;
    let mut events = a.run(prompt("k", "hi"), "U").await;
    let mut seen = Vec::new();
    for size in [1, 10, 100_000, 2_000_000, 1] {
        a.fake.notify("item/agentMessage/delta", "U", json!({ "itemId": "m", "delta": "x".repeat(size) }));
        seen.push(events.next().await);
        assert!(b.server.watch_turn(&events.turn_id, events.sequence - 1).await.next().await == seen[seen.len() - 1]);
    }
    a.fake.end("U", "completed");
    seen.push(events.next().await);
    a.server.stop().await;
    for skipped in 0..seen.len() {
        let mut watcher = b.server.watch_turn(&events.turn_id, 1 + skipped as u64).await;
        for event in &seen[skipped..] {
            assert!(watcher.next().await == *event, "after {skipped}");
        }
    }
}

#[tokio::test]
async fn turns_queue_in_order_across_hosts_and_a_repeat_holds_its_turn() {
    let (mut a, mut b) = two_hosts(&[]).await;
    let first = a.run(with_id("1"), "1").await;
    let mut waiting = Vec::new();
    for (host, id) in [(&b, "2"), (&a, "3"), (&b, "4")] {
        waiting.push(host.server.run_turn(queued(id)).await.unwrap());
    }
    let ids: Vec<_> = waiting.iter().map(|turn| turn.turn_id.clone()).collect();
    assert_eq!(a.server.describe("k").await.unwrap().queued_turn_ids, ids);

    let repeat = b.server.run_turn(with_id("1")).await.unwrap();
    drop(first);
    // Had the turn been interrupted, Codex would hear of that first.
    a.server.describe("k").await.unwrap();
    a.fake.ask(json!("question"), "future/request", "1", json!({}));
    assert_eq!(a.fake.next().await["id"], "question");
    drop(repeat);
    a.fake.expect("turn/interrupt").await;
    a.fake.end("1", "interrupted");
    for (turn, id) in waiting.into_iter().zip(["2", "3", "4"]) {
        let fake = if id == "3" { &mut a.fake } else { &mut b.fake };
        let start = fake.expect("turn/start").await;
        assert_eq!(start["params"]["input"][0]["text"], id);
        fake.name_turn(&start, id);
        fake.end(id, "completed");
        assert_eq!(turn.ending().await, "COMPLETED");
    }
}

#[tokio::test]
async fn a_request_id_has_one_prompt_and_one_result_on_every_host() {
    let (mut a, b) = two_hosts(&["--shutdown-grace=1ms"]).await;
    let mut results = Vec::new();
    for conversation in ["", "k"] {
        let request = v1::RunTurnRequest { conversation: conversation.into(), ..with_id("r") };
        let events = a.run(request.clone(), &format!("U{conversation}")).await;
        let other = v1::RunTurnRequest { prompt: "other".into(), ..request.clone() };
        assert_eq!(b.server.run_turn(other).await.err().unwrap().code(), Code::AlreadyExists);
        if conversation.is_empty() {
            a.fake.end("U", "completed");
        }
        results.push((request, tokio::spawn(events.result())));
        eventually(async || !conversation.is_empty() || results[0].1.is_finished()).await;
    }
    a.server.stop().await;
    for ((request, result), status) in results.into_iter().zip([v1::TurnStatus::Completed, v1::TurnStatus::Failed]) {
        let result = result.await.unwrap();
        assert_eq!(result.status(), status);
        assert_eq!(b.server.run_turn(request).await.unwrap().result().await, result);
    }
}

#[tokio::test]
async fn a_lost_host_loses_its_running_turn_and_not_its_queue() {
    let (mut a, mut b) = two_hosts(&[SHORT_LEASE]).await;
    let mut events = a.run(with_id("1"), "1").await;
    let waiting = a.server.run_turn(queued("2")).await.unwrap();
    let unkept = a.server.run_turn(v1::RunTurnRequest { request_id: String::new(), ..queued("3") }).await.unwrap();
    a.call("1", "c");
    events.call().await;
    a.fake.notify("item/agentMessage/delta", "1", json!({ "itemId": "m", "delta": "never saved" }));
    events.next().await;
    a.server.kill().await;

    assert_eq!(b.server.watch_turn(&events.turn_id, events.sequence).await.ending().await, "FAILED LINK_LOST unknown");
    let start = b.fake.expect("turn/start").await;
    assert_has(&start["params"]["additionalContext"], "pay (made: 1, without a result: 1)");
    b.fake.name_turn(&start, "2");
    b.fake.end("2", "completed");
    assert_eq!(b.server.watch_turn(&waiting.turn_id, 0).await.ending().await, "COMPLETED");
    assert_eq!(b.server.watch_turn(&unkept.turn_id, 0).await.ending().await, "FAILED LINK_LOST retryable");
    assert_eq!(b.server.run_turn(with_id("1")).await.unwrap().ending().await, "FAILED LINK_LOST unknown");
}

#[tokio::test]
async fn a_queued_turn_outlives_a_crash_of_codex() {
    let mut host = Host::start(&[]).await;
    let running = host.run(prompt("k", "1"), "1").await;
    let waiting = host.server.run_turn(queued("2")).await.unwrap();
    host.fake.hang_up();
    assert_eq!(running.ending().await, "FAILED LINK_LOST unknown");
    host.fake.accept("2").await;
    host.fake.end("2", "completed");
    assert_eq!(waiting.ending().await, "COMPLETED");
}

#[tokio::test]
async fn a_host_that_shuts_down_hands_its_queue_over() {
    let (mut a, b) = two_hosts(&[]).await;
    let running = a.run(with_id("1"), "1").await;
    let mut waiting = b.server.run_turn(queued("2")).await.unwrap();
    let unkept = b.server.run_turn(v1::RunTurnRequest { request_id: String::new(), ..queued("3") }).await.unwrap();
    b.server.stop().await;
    assert_has(waiting.stream.message().await.unwrap_err().message(), "shutting down");
    assert_eq!(unkept.ending().await, "FAILED LINK_LOST retryable");
    a.fake.end("1", "completed");
    running.result().await;
    a.fake.accept("2").await;
    a.fake.end("2", "completed");
    assert_eq!(a.server.watch_turn(&waiting.turn_id, 0).await.ending().await, "COMPLETED");
}

#[tokio::test]
async fn a_host_that_has_lost_its_lease_sends_no_call_and_saves_nothing() {
    for read_only in [false, true] {
        let ledger = Files::new();
        let (mut a, b) = two_hosts(&[SHORT_LEASE, "--ledger", &ledger.path("ledger")]).await;
        let tools = vec![v1::Tool { name: "pay".into(), read_only, ..Default::default() }];
        let mut events = a.run(v1::RunTurnRequest { tools, ..with_id("r") }, "U").await;
        let watcher = b.server.watch_turn(&events.turn_id, 0).await;
        crate::support::freeze_outside_a_write(&a.server, &ledger.path("ledger")).await;
        assert_eq!(watcher.ending().await, "FAILED LINK_LOST unknown");
        a.call("U", "c");
        a.fake.say("U", "late");
        a.fake.end("U", "completed");
        a.server.signal(a.server.pid, Signal::CONT);
        let result = loop {
            match events.next().await {
                Event::ToolCall(call) => panic!("{call:?}"),
                Event::Result(result) => break result,
                _ => {}
            }
        };
        assert_eq!(b.server.run_turn(with_id("r")).await.unwrap().result().await, result);
        assert!(result.error.unwrap().outcome_unknown);
    }
}

#[tokio::test]
async fn a_budget_holds_across_hosts_and_a_full_window_costs_nothing() {
    let (mut a, mut b) = two_hosts(&["--caller-max-tokens=100", "--token-period=10years"]).await;
    let usage = |total: u64| json!({ "tokenUsage": { "total": { "totalTokens": total }, "modelContextWindow": 9000 } });
    for (host, key) in [(&mut a, "a"), (&mut b, "b")] {
        let events = host.run(prompt(key, "hi"), "U").await;
        [9000, 9060].into_iter().for_each(|total| host.fake.notify("thread/tokenUsage/updated", "U", usage(total)));
        host.fake.end("U", "completed");
        assert_eq!(events.result().await.usage.unwrap().total_tokens, 60);
    }
    assert_has(a.server.run_turn(prompt("a", "more")).await.err().unwrap(), "budget of 100 tokens");
}

#[tokio::test]
async fn conversations_count_towards_the_callers_share_of_the_ledger() {
    let mut host = Host::start(&["--max-ledger-size=64KiB"]).await;
    let large = v1::RunTurnRequest { prompt: "x".repeat(100_000), ..with_id("r") };
    let events = host.run(large.clone(), "U").await;
    host.fake.end("U", "completed");
    events.result().await;
    assert_has(host.server.run_turn(prompt("other", "hi")).await.err().unwrap(), "ledger size limit");
    assert_eq!(host.server.run_turn(large).await.unwrap().ending().await, "COMPLETED");
    let delete = v1::DeleteConversationRequest { conversation: "k".into() };
    host.server.agents().await.delete_conversation(delete).await.unwrap();
    host.run(prompt("other", "hi"), "V").await;
}

#[tokio::test]
async fn without_a_ledger_only_conversations_are_refused() {
    let (mut fake, mut command) = (Fake::start().await, cellhost());
    command.env("KUBERNETES_SERVICE_HOST", "10.0.0.1").args(["serve", "--listen=grpc://127.0.0.1:0"]);
    let server = Server::spawn(fake.as_codex_of(&mut command)).await;
    assert_has(server.run_turn(prompt("k", "hi")).await.err().unwrap(), "--ledger");
    let request = v1::RunTurnRequest { conversation: String::new(), ..with_id("r") };
    let events = tokio::join!(server.run_turn(request.clone()), fake.accept("U")).0.unwrap();
    fake.end("U", "completed");
    assert_eq!(events.ending().await, "COMPLETED");
    assert_eq!(server.run_turn(request).await.unwrap().ending().await, "COMPLETED");
    assert!(!std::path::Path::new(&default_ledger()).exists());
}

#[tokio::test]
async fn a_codex_that_is_too_old_is_refused_and_an_untested_one_is_named() {
    let releases = [
        ("cellhost/0.160.0 (Debian)", 1, "too old"),
        ("cellhost/0.172.0 (Debian)", 1, "too old"),
        ("cellhost/0.177.4 (Debian)", 0, "and not with 0.177.4"),
        ("cellhost/1.0.0-alpha.1", 0, "and not with 1.0.0-alpha.1"),
    ];
    for (user_agent, status, words) in releases {
        let fake = Fake::start().await;
        fake.books.lock().user_agent = user_agent;
        let (found, report, _) = finish(fake.as_codex_of(cellhost().arg("doctor")), "").await;
        assert_eq!((found, report.contains(words)), (status, true), "{report}");
    }
    let fake = Fake::start().await;
    fake.books.lock().user_agent = releases[0].0;
    let (status, _, errors) =
        soon(finish(fake.as_codex_of(cellhost().args(["serve", "--listen=grpc://127.0.0.1:0"])), "")).await;
    assert_eq!((status, errors.contains("too old")), (1, true), "{errors}");
}
