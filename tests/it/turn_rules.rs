//! The rules for settling turns, against a scripted app-server that does what real Codex will not do on demand.

use serde_json::{Value, json};
use tonic::Code;

use crate::support::{
    Server, assert_has, eventually,
    fake::Fake,
    soon,
    turns::{Events, prompt},
    v1::{self, run_turn_response::Event},
};

struct Rig {
    fake: Fake,
    host: Server,
}

impl Rig {
    async fn new(flags: &[&str]) -> Self {
        let fake = Fake::start().await;
        Self { host: fake.host(flags).await, fake }
    }

    /// Runs a turn, and has `answer` deal with its `turn/start`.
    async fn start_with(&mut self, request: v1::RunTurnRequest, answer: impl FnOnce(&Fake, &Value)) -> Events {
        let fake = &mut self.fake;
        let answered = async {
            let start = fake.expect("turn/start").await;
            answer(fake, &start);
        };
        tokio::join!(self.host.run_turn(request), answered).0.unwrap()
    }

    /// A turn that Codex has named and begun.
    async fn start(&mut self, turn: &str) -> Events {
        self.start_with(prompt("k", "hi"), |fake, start| {
            fake.name_turn(start, turn);
            fake.begin(turn);
        })
        .await
    }

    async fn answer(&self, events: &Events, call: &v1::ToolCall, result: v1::tool_result::Result) {
        let result = Some(v1::ToolResult {
            invocation_id: call.invocation_id.clone(),
            result: Some(result),
            ..Default::default()
        });
        self.host
            .agents()
            .await
            .complete_tool_call(v1::CompleteToolCallRequest { turn_id: events.turn_id.clone(), result })
            .await
            .unwrap();
    }
}

fn call(id: &str) -> Value {
    json!({ "callId": id, "tool": "t", "arguments": {} })
}

fn with_id(request_id: &str) -> v1::RunTurnRequest {
    v1::RunTurnRequest { request_id: request_id.into(), ..prompt("k", "hi") }
}

#[tokio::test]
async fn messages_are_classified_by_shape_though_ids_collide() {
    let mut rig = Rig::new(&[]).await;
    let mut ids = Vec::new();
    let mut events = rig
        .start_with(prompt("k", "hi"), |fake, start| {
            ids = vec![start["id"].clone(), start["id"].to_string().into()];
            ids.iter().for_each(|id| fake.ask(id.clone(), "item/tool/call", "U", call(&id.to_string())));
            fake.send(json!({ "id": ids[1], "error": { "code": 1, "message": "a reply to nothing" } }));
            fake.name_turn(start, "U");
        })
        .await;
    let calls = [events.call().await, events.call().await];
    for (call, id) in calls.iter().zip(ids).rev() {
        rig.answer(&events, call, v1::tool_result::Result::Error("no".into())).await;
        let reply = rig.fake.next().await;
        assert_eq!((&reply["id"], &reply["result"]["errorMessage"]), (&id, &json!("no")));
    }
}

#[tokio::test]
async fn a_huge_line_split_inside_a_character_reaches_a_slow_caller() {
    let mut rig = Rig::new(&[]).await;
    let events = rig.start("U").await;
    let text = "é".repeat(10 << 20);
    let line = format!(
        "{}\n",
        json!({ "method": "item/completed", "params": { "threadId": "T", "turnId": "U", "item": { "type": "agentMessage", "text": text } } })
    );
    let inside = line.find('é').unwrap() + (1 << 20) + 1;
    rig.fake.write(&line.as_bytes()[..inside]);
    rig.fake.write(&line.as_bytes()[inside..]);
    rig.fake.end("U", "completed");
    // The turn settles although nobody is reading.
    eventually(async || rig.host.describe("k").await.unwrap().running_turn_id.is_empty()).await;
    assert!(events.result().await.text == text);
}

#[tokio::test]
async fn few_requests_are_in_flight_and_overload_is_retried() {
    let mut rig = Rig::new(&[]).await;
    rig.host.describe("k").await.unwrap_err();
    rig.fake.books.lock().taken_over.insert("model/list");
    let agents = rig.host.agents().await;
    let listing = futures_util::future::join_all(
        (0..40).map(async |_| agents.clone().list_models(v1::ListModelsRequest {}).await.is_ok()),
    );
    let answering = async {
        let mut waiting = Vec::new();
        for _ in 0..32 {
            waiting.push(rig.fake.next().await);
        }
        let is_lookup = |request: &&Value| request["method"] == "model/list";
        assert_eq!(rig.fake.books.lock().requests.iter().filter(is_lookup).count(), 32);
        rig.fake.books.lock().taken_over.clear();
        waiting.iter().for_each(|request| rig.fake.refuse(request, -32001, "Server overloaded; retry later."));
    };
    assert_eq!(tokio::join!(listing, answering).0, [true; 40]);
}

#[tokio::test]
async fn a_start_that_times_out_is_unknown_and_is_never_sent_again() {
    let mut rig = Rig::new(&["--app-server-timeout", "2s"]).await;
    let events = rig.start_with(with_id("r"), |fake, _| fake.notify("warning", "", json!({}))).await;
    assert_eq!(events.ending().await, "FAILED LINK_LOST unknown");
    drop(rig.host);
    rig.fake.hang_up();
    rig.host = rig.fake.host(&[]).await;
    assert_eq!(rig.host.run_turn(with_id("r")).await.unwrap().ending().await, "FAILED LINK_LOST unknown");
    assert_eq!(rig.fake.books.lock().requests.iter().filter(|request| request["method"] == "turn/start").count(), 1);
}

#[tokio::test]
async fn a_broken_link_fails_its_turns_and_threads_resume_with_all_their_settings() {
    let mut rig = Rig::new(&[]).await;
    let breakers: [fn(&Fake); 3] =
        [Fake::hang_up, |fake| fake.write("{ not json\n"), |fake| fake.write(vec![b' '; 65 << 20])];
    for breaker in breakers {
        let events = rig.start("U").await;
        breaker(&rig.fake);
        assert_eq!(events.ending().await, "FAILED LINK_LOST unknown");
        eventually(async || rig.host.agents().await.list_models(v1::ListModelsRequest {}).await.is_ok()).await;
    }
    let books = rig.fake.books.lock();
    let params =
        |method: &str| books.requests.iter().rfind(|request| request["method"] == method).unwrap()["params"].clone();
    let (started, resumed) = (params("thread/start"), params("thread/resume"));
    assert_eq!((&started["config"]["features.shell_tool"], &started["sandbox"]), (&json!(false), &json!("read-only")));
    assert!(["config", "sandbox", "approvalPolicy", "cwd"].iter().all(|key| started[key] == resumed[key]));
}

#[tokio::test]
async fn a_thread_has_one_turn_and_stays_open_if_closing_fails() {
    let mut rig = Rig::new(&[]).await;
    let (events, mut agents) = (rig.start("U").await, rig.host.agents().await);
    let close = || v1::CloseConversationRequest { conversation: "k".into() };
    assert_eq!(rig.host.run_turn(prompt("k", "again")).await.err().unwrap().code(), Code::Aborted);
    assert_eq!(agents.close_conversation(close()).await.unwrap_err().code(), Code::Aborted);
    assert_eq!(
        agents
            .compact_conversation(v1::CompactConversationRequest { conversation: "k".into() })
            .await
            .unwrap_err()
            .code(),
        Code::Aborted
    );
    rig.fake.end("U", "completed");
    events.result().await;

    rig.fake.books.lock().taken_over.insert("thread/unsubscribe");
    let refusing = async {
        let request = rig.fake.next().await;
        rig.fake.refuse(&request, -32600, "/secret/path");
    };
    let status = tokio::join!(agents.close_conversation(close()), refusing).0.unwrap_err();
    assert!(!status.message().contains("secret") && rig.host.describe("k").await.unwrap().loaded);
}

#[tokio::test]
async fn events_and_even_the_ending_may_precede_the_reply() {
    let mut rig = Rig::new(&[]).await;
    let events = rig.start_with(prompt("k", "hi"), |fake, start| {
        fake.begin("U");
        fake.say("U", "early");
        fake.end("U", "completed");
        fake.name_turn(start, "U");
    });
    assert_eq!(events.await.ending().await, "COMPLETED early");
}

#[tokio::test]
async fn other_threads_and_turns_and_unknown_values_do_no_harm() {
    let mut rig = Rig::new(&[]).await;
    let mut events = rig.start("U").await;
    rig.fake.send(json!({ "method": "turn/completed", "params": { "threadId": "other", "turn": { "id": "U", "status": "failed" } } }));
    rig.fake.notify("future/method", "U", json!({}));
    rig.fake.notify("thread/status/changed", "U", json!({ "status": { "type": "idle" } }));
    rig.fake.say("X", "not ours");
    rig.fake.end("X", "failed");
    rig.fake.end("", "failed");
    let item = json!({ "type": "hologram", "id": "h", "text": [1] });
    rig.fake.notify("item/started", "U", json!({ "item": item, "novel": true }));
    assert_eq!(
        events.next().await,
        Event::Item(v1::TurnItem { id: "h".into(), kind: "hologram".into(), completed: false, json: item.to_string() })
    );
    rig.fake.end("U", "completed");
    assert_eq!(events.ending().await, "COMPLETED");
}

#[tokio::test]
async fn a_refused_request_may_be_repeated() {
    let mut rig = Rig::new(&[]).await;
    let refused = rig.start_with(with_id("r"), |fake, start| fake.refuse(start, -32600, "Server is draining")).await;
    assert_eq!(refused.ending().await, "FAILED REJECTED retryable");
    let done = rig.start_with(with_id("r"), |fake, start| fake.name_turn(start, "U")).await;
    rig.fake.end("U", "completed");
    assert_eq!(done.ending().await, "COMPLETED");
    assert_eq!(rig.host.run_turn(with_id("r")).await.unwrap().ending().await, "COMPLETED");
}

#[tokio::test]
async fn only_completed_is_success() {
    let mut rig = Rig::new(&[]).await;
    let endings = [("interrupted", "CANCELED"), ("failed", "FAILED UPSTREAM"), ("novel", "FAILED PROTOCOL unknown")];
    for (status, expected) in endings {
        let events = rig.start(status).await;
        rig.fake.end(status, status);
        assert_eq!(events.ending().await, expected);
    }
}

#[tokio::test]
async fn an_error_is_the_cause_of_the_failure_that_follows() {
    let mut rig = Rig::new(&["--show-upstream-errors"]).await;
    let mut events = rig.start("U").await;
    rig.fake.notify("error", "U", json!({ "willRetry": true, "error": { "message": "again" } }));
    assert!(matches!(events.next().await, Event::Retrying(error) if error.message == "again"));
    rig.fake.notify("error", "U", json!({ "error": { "message": "the cause" } }));
    rig.fake.end("U", "failed");
    assert_eq!(events.result().await.error.unwrap().message, "the cause");
}

#[tokio::test]
async fn a_turn_that_came_first_does_not_settle_ours() {
    let mut rig = Rig::new(&[]).await;
    let events = rig.start_with(prompt("k", "hi"), |fake, start| {
        fake.say("goal", "not ours");
        fake.end("goal", "failed");
        fake.name_turn(start, "U");
        fake.begin("U");
        fake.end("U", "completed");
    });
    assert_eq!(events.await.ending().await, "COMPLETED");
}

#[tokio::test]
async fn a_turn_that_nobody_asked_for_is_adopted() {
    let mut rig = Rig::new(&[]).await;
    let first = rig.start("U").await;
    rig.fake.end("U", "completed");
    rig.fake.begin("goal");
    rig.fake.say("goal", "by itself");
    let asked_for = first.turn_id.clone();
    first.result().await;
    let mut turn_id = String::new();
    eventually(async || {
        turn_id = rig.host.describe("k").await.unwrap().running_turn_id;
        !turn_id.is_empty()
    })
    .await;
    assert_ne!(turn_id, asked_for);
    assert_eq!(rig.host.run_turn(prompt("k", "hi")).await.err().unwrap().code(), Code::Aborted);
    rig.fake.end("goal", "completed");
    assert_eq!(rig.host.watch_turn(&turn_id, 1).await.ending().await, "COMPLETED by itself");
}

#[tokio::test]
async fn an_early_cancel_interrupts_once_and_a_forced_ending_stands() {
    let mut rig = Rig::new(&["--interrupt-grace", "50ms"]).await;
    let start = tokio::select! {
        _ = rig.host.run_turn(with_id("r")) => unreachable!(),
        start = rig.fake.expect("turn/start") => start,
    };
    rig.fake.name_turn(&start, "U");
    let interrupt = rig.fake.expect("turn/interrupt").await;
    assert_eq!(interrupt["params"]["turnId"], "U");
    rig.fake.refuse(&interrupt, -32600, "no active turn to interrupt");
    let events = rig.host.run_turn(with_id("r")).await.unwrap();
    rig.host.interrupt_turn(&events.turn_id).await;
    assert_eq!(events.ending().await, "CANCELED");

    // The late ending belongs to no turn, and no second interrupt precedes the next start.
    let next = rig.start_with(prompt("k", "hi"), |fake, start| {
        fake.end("U", "failed");
        fake.name_turn(start, "V");
        fake.end("V", "completed");
    });
    assert_eq!(next.await.ending().await, "COMPLETED");
}

#[tokio::test]
async fn a_detached_turn_goes_on_and_is_picked_up_after_a_sequence_number() {
    let mut rig = Rig::new(&[]).await;
    let mut events = rig
        .start_with(v1::RunTurnRequest { detach: true, ..prompt("", "hi") }, |fake, start| fake.name_turn(start, "U"))
        .await;
    rig.fake.say("U", "one");
    events.next().await;
    let (turn_id, seen) = (events.turn_id.clone(), events.sequence);
    drop(events);
    let mut watcher = rig.host.watch_turn(&turn_id, seen).await;
    rig.fake.ask(0.into(), "item/tool/call", "U", call("c"));
    assert!(matches!(watcher.next().await, Event::ToolCall(_)) && watcher.sequence == seen + 1);
    rig.fake.end("U", "completed");
    assert_eq!((watcher.ending().await, &rig.fake.next().await["id"]), ("COMPLETED one".into(), &json!(0)));
}

#[tokio::test]
async fn a_steer_counts_only_once_its_message_appears() {
    let mut rig = Rig::new(&[]).await;
    let (events, agents) = (rig.start("U").await, rig.host.agents().await);
    let steer = async || {
        let request =
            v1::SteerTurnRequest { turn_id: events.turn_id.clone(), prompt: "more".into(), images: Vec::new() };
        soon(agents.clone().steer_turn(request)).await.unwrap().into_inner().delivered
    };
    let codex = async {
        let first = rig.fake.expect("turn/steer").await;
        rig.fake.notify(
            "item/started",
            "U",
            json!({ "item": { "type": "userMessage", "clientId": first["params"]["clientUserMessageId"] } }),
        );
        let second = rig.fake.expect("turn/steer").await;
        rig.fake.reply(&second, json!({ "turnId": "U" }));
        rig.fake.end("U", "interrupted");
    };
    let (first, second, ()) = tokio::join!(steer(), steer(), codex);
    assert!(first != second && !steer().await);
}

#[tokio::test]
async fn every_request_gets_one_reply_and_a_repeated_call_is_a_fault() {
    let mut rig = Rig::new(&[]).await;
    let events = rig.start("U").await;
    rig.fake.ask(0.into(), "future/request", "U", json!({}));
    assert_eq!(rig.fake.next().await["error"]["code"], -32601);
    rig.fake.send(json!({ "id": 1, "method": "item/tool/call", "params": { "threadId": "unknown" } }));
    assert_eq!(rig.fake.next().await["error"]["code"], -32601);
    rig.fake.ask(2.into(), "mcpServer/elicitation/request", "U", json!({}));
    assert_eq!(rig.fake.next().await["result"]["action"], "decline");
    [3, 4].into_iter().for_each(|id| rig.fake.ask(id.into(), "item/tool/call", "U", call("same")));
    assert_eq!(events.ending().await, "FAILED PROTOCOL unknown");
    assert_eq!([&rig.fake.next().await["id"], &rig.fake.next().await["id"]], [4, 3]);
}

#[tokio::test]
async fn questions_are_withdrawn_or_declined_and_late_answers_are_harmless() {
    let mut rig = Rig::new(&["--approval-timeout", "100ms"]).await;
    let mut events = rig.start("U").await;
    rig.fake.ask(0.into(), "item/tool/call", "an earlier turn", call("c"));
    let call = events.call().await;
    rig.fake.notify(
        "item/completed",
        "an earlier turn",
        json!({ "item": { "type": "dynamicToolCall", "id": "c", "status": "failed" } }),
    );
    assert!(
        matches!(events.next().await, Event::ToolCallCancelled(withdrawn) if withdrawn.invocation_id == call.invocation_id)
    );
    rig.answer(&events, &call, v1::tool_result::Result::OutputJson("1".into())).await;
    assert_eq!(rig.fake.next().await["result"]["success"], false);
    assert!(rig.host.watch_turn(&events.turn_id, 0).await.call().await.closed);

    for (id, is_resolved) in [(1, true), (2, false)] {
        rig.fake.ask(id.into(), "item/fileChange/requestApproval", "U", json!({ "itemId": "i" }));
        if is_resolved {
            rig.fake.notify("serverRequest/resolved", "U", json!({ "requestId": id }));
        }
        assert!(matches!(
            (events.next().await, events.next().await),
            (Event::ApprovalRequest(_), Event::ToolCallCancelled(_))
        ));
        assert_eq!(rig.fake.next().await, json!({ "id": id, "result": { "decision": "decline" } }));
    }
    rig.fake.end("U", "completed");
    events.result().await;
    rig.fake.ask(3.into(), "item/tool/call", "U", self::call("after the turn"));
    assert_eq!(rig.fake.next().await["result"]["success"], false);
}

#[tokio::test]
async fn the_result_has_the_completed_text_the_rise_in_usage_and_the_real_model() {
    let mut rig = Rig::new(&[]).await;
    let usage =
        |total: u64| json!({ "tokenUsage": { "total": { "totalTokens": total }, "last": { "totalTokens": 7 } } });
    let mut events = rig
        .start_with(prompt("k", "hi"), |fake, start| {
            fake.notify("thread/tokenUsage/updated", "old", usage(100));
            fake.name_turn(start, "U");
        })
        .await;
    rig.fake.notify("item/agentMessage/delta", "U", json!({ "itemId": "abandoned", "delta": "half" }));
    rig.fake.notify("model/rerouted", "U", json!({ "fromModel": "fake", "toModel": "other" }));
    assert!(matches!(events.next().await, Event::TextDelta(delta) if delta.item_id == "abandoned"));
    assert!(matches!(events.next().await, Event::Rerouted(_)));
    rig.fake.say("U", "whole");
    [107, 107, 130].into_iter().for_each(|total| rig.fake.notify("thread/tokenUsage/updated", "U", usage(total)));
    rig.fake.end("U", "completed");
    let result = events.result().await;
    assert_eq!((&*result.text, result.usage.unwrap().total_tokens, &*result.model), ("whole", 30, "other"));
}

#[tokio::test]
async fn errors_are_typed_and_their_text_is_withheld() {
    use v1::TurnErrorKind as Kind;
    let mut rig = Rig::new(&[]).await;
    let failures = [
        (json!({ "codexErrorInfo": "bioPolicy" }), Kind::SafetyRefusal, false),
        (
            json!({ "codexErrorInfo": { "responseTooManyFailedAttempts": { "httpStatusCode": 429 } } }),
            Kind::RateLimit,
            true,
        ),
        (json!({ "codexErrorInfo": { "httpConnectionFailed": { "httpStatusCode": 401 } } }), Kind::Unauthorized, false),
        (json!({ "codexErrorInfo": "serverOverloaded" }), Kind::Upstream, true),
        (json!({ "codexErrorInfo": [] }), Kind::Upstream, false),
    ];
    for (serial, (mut error, kind, retryable)) in failures.into_iter().enumerate() {
        let events = rig.start(&serial.to_string()).await;
        error["message"] = "https://secret".into();
        rig.fake.notify(
            "turn/completed",
            &serial.to_string(),
            json!({ "turn": { "status": "failed", "error": error } }),
        );
        let error = events.result().await.error.unwrap();
        assert_eq!((error.kind(), error.retryable, error.message.contains("secret")), (kind, retryable, false));
    }
}

#[tokio::test]
async fn a_silent_turn_stalls_and_an_idle_conversation_is_unloaded() {
    let mut rig = Rig::new(&["--turn-stall-time", "50ms", "--conversation-idle-time", "50ms"]).await;
    assert_eq!(rig.start("U").await.ending().await, "FAILED STALLED unknown");
    rig.fake.expect("turn/interrupt").await;
    eventually(async || rig.fake.books.lock().requests.iter().any(|request| request["method"] == "thread/unsubscribe"))
        .await;
    assert!(!rig.host.describe("k").await.unwrap().loaded);
}

#[tokio::test]
async fn more_than_the_operator_allows_is_denied() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/", folder.path().join("out")).unwrap();
    let rig = Rig::new(&["--allow-folder", folder.path().to_str().unwrap(), "--allow-tool"]).await;
    let plain = v1::TurnSettings::default;
    let cwd = |name: &str| v1::TurnSettings { cwd: format!("{}{name}", folder.path().display()), ..plain() };
    let asked = [
        (v1::TurnSettings { shell: Some(true), ..plain() }, Code::PermissionDenied),
        (v1::TurnSettings { web_search: Some(true), ..plain() }, Code::PermissionDenied),
        (v1::TurnSettings { sandbox: v1::SandboxMode::DangerFullAccess.into(), ..plain() }, Code::PermissionDenied),
        (v1::TurnSettings { approvals: v1::ApprovalPolicy::OnRequest.into(), ..plain() }, Code::PermissionDenied),
        (cwd("/out/missing"), Code::PermissionDenied),
        (cwd("-sibling"), Code::PermissionDenied),
        (cwd("/.."), Code::InvalidArgument),
    ];
    for (settings, code) in asked {
        let refused = rig
            .host
            .run_turn(v1::RunTurnRequest { settings: Some(settings), ..prompt("k", "hi") })
            .await
            .err()
            .unwrap();
        assert_eq!(refused.code(), code, "{refused}");
    }
    let tools = vec![v1::Tool { name: "exec-command".into(), ..Default::default() }];
    assert_has(
        rig.host.run_turn(v1::RunTurnRequest { tools, ..prompt("k", "hi") }).await.err().unwrap(),
        "tools[0].name",
    );

    let without = Server::start(&[]).await;
    let refused = without.run_turn(prompt("", "hi")).await.err().unwrap();
    assert_eq!((refused.code(), refused.message().contains("--codex")), (Code::FailedPrecondition, true));
    without.until_agent_is(false).await;
}
