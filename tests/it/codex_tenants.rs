//! On real Codex: what keeps the turns of several callers apart, and the record of who did what.

use std::fs;

use cellhost::client::{Client, Code, Prompt, Sandbox, Tool, TurnErrorKind, TurnEvent, TurnStatus};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    mcp::listing,
    support::{
        Files, Log, PARK, Server, assert_has, assert_refused, cellhost,
        codex::Codex,
        eventually, finish, http_get,
        mcp::FakeMcp,
        soon,
        turns::{result_of, script},
        web::FakeWeb,
    },
};

/// Each caller's token is its name.
struct Tenants {
    codex: Codex,
    files: Files,
}

impl Tenants {
    async fn new(config: &str) -> Self {
        let files = Files::new();
        let names = ["alice".into(), "bob".into()].into_iter().chain((0..10).map(|serial| format!("caller{serial}")));
        files.write("tokens", names.map(|name| format!("{name} {name}\n")).collect::<String>());
        files.write("admin", "admin");
        files.write("host.toml", format!("token_file = 'tokens'\nadmin_token_file = 'admin'\n{config}"));
        Self { codex: Codex::set_up().await, files }
    }

    async fn host(&self, flags: &[&str]) -> (Server, Log) {
        self.codex.logged_host(&[&["--config", &self.files.path("host.toml")], flags].concat()).await
    }
}

async fn alice_and_bob(host: &Server) -> (Client, Client) {
    (host.client_with("alice").await, host.client_with("bob").await)
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn each_caller_has_its_own_permissions_models_and_list() {
    let config = "allow_model = ['mock', 'other']\n\
        [callers.alice]\nallow_folder = 'a'\nallow_sandbox = ['workspace-write']\nallow_tool = ['shell']\nallow_approvals = true\n\
        [callers.bob]\nallow_folder = ['b']\nallow_model = 'small'";
    let tenants = Tenants::new(config).await;
    let [of_alice, of_bob] = ["a", "b"].map(|name| tenants.files.path(name));
    [&of_alice, &of_bob].iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let (host, _log) = tenants.host(&[]).await;
    let (alice, bob) = alice_and_bob(&host).await;
    let hi = |key: &str| Prompt::new("hi").conversation(key);
    let full = hi("a1").cwd(&of_alice).sandbox(Sandbox::WorkspaceWrite).shell(true).ask_beyond_sandbox().model("other");
    assert_eq!(result_of(&alice, full).await.model, "other");
    assert_eq!(result_of(&bob, hi("b1").cwd(&of_bob).web_search(true)).await.model, "small");
    let denied = [
        (&alice, hi("x").cwd(&of_bob)),
        (&alice, hi("x").web_search(true)),
        (&alice, hi("a1").model("small")),
        (&bob, hi("x").cwd(&of_alice)),
        (&bob, hi("x").cwd(&of_bob).sandbox(Sandbox::WorkspaceWrite)),
        (&bob, hi("b1").shell(true).update_if_changed()),
        (&bob, hi("x").ask_beyond_sandbox()),
        (&bob, hi("x").model("mock")),
    ];
    for (client, prompt) in denied {
        assert_refused(client.run_turn(prompt).await.unwrap_err(), Code::PERMISSION_DENIED);
    }
    let models = async |client: &Client| {
        client
            .list_models()
            .await
            .unwrap()
            .into_iter()
            .map(|model| format!("{} {}", model.id, model.is_default))
            .collect::<Vec<_>>()
    };
    assert_eq!([models(&alice).await, models(&bob).await].concat(), ["mock true", "other false", "small true"]);

    for key in ["a2", "a3"] {
        result_of(&alice, hi(key)).await;
    }
    let first = alice.list_conversations(2, None).await.unwrap();
    let second = alice.list_conversations(2, first.next_page_token.as_deref()).await.unwrap();
    let of_bob = bob.list_conversations(0, None).await.unwrap();
    assert!(second.next_page_token.is_none() && first.conversations[0].created <= first.conversations[0].updated);
    assert_refused(
        bob.list_conversations(2, first.next_page_token.as_deref()).await.unwrap_err(),
        Code::INVALID_ARGUMENT,
    );
    let keys =
        [first, second, of_bob].map(|page| page.conversations.into_iter().map(|listed| listed.key).collect::<String>());
    assert_eq!(keys, ["a1a2", "a3", "b1"]);
    assert_refused(bob.fork_conversation("a2", "mine", None).await.unwrap_err(), Code::NOT_FOUND);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_token_budget_stops_a_turn_and_outlives_the_host() {
    // Each of the mock model's answers takes 25 tokens.
    let tenants = Tenants::new("[callers.alice]\nmax_tokens = 60\ntoken_period = '100years'").await;
    let (host, _log) = tenants.host(&[]).await;
    let (alice, bob) = alice_and_bob(&host).await;
    assert_eq!(result_of(&alice, Prompt::new("one")).await.status, TurnStatus::Completed);
    let endless = || script(json!([{ "exec": "1" }, { "exec": "2" }, { "exec": "3" }, { "exec": "4" }, { "hang": 1 }]));
    let TurnStatus::Failed(error) = result_of(&alice, endless().conversation("k")).await.status else { panic!() };
    assert_eq!((error.kind, &*error.code), (TurnErrorKind::UsageLimit, "tokenBudget"));
    assert_eq!(result_of(&bob, Prompt::new("free")).await.text, "free");
    assert_refused(alice.compact_conversation("k").await.unwrap_err(), Code::RESOURCE_EXHAUSTED);
    host.stop().await;

    let (host, _log) = tenants.host(&[]).await;
    let error = host.client_with("alice").await.run_turn(Prompt::new("more")).await.unwrap_err();
    assert_has(&error, "budget of 60 tokens is used up; it renews at 20");
    assert_refused(error, Code::RESOURCE_EXHAUSTED);
    let stored = host.client_with("alice").await.list_turns("k", 0, None).await.unwrap().turns.remove(0);
    assert!(matches!(stored.result.unwrap().status, TurnStatus::Failed(error) if error.code == "tokenBudget"));
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_turns_cells_are_its_callers_and_the_operator_sees_and_ends_both() {
    let tenants = Tenants::new("[callers.alice]\nmax_memory = '16MiB'\nmax_sessions = 1").await;
    let (host, _log) = tenants.host(&[]).await;
    let ((alice, bob), admin) = (alice_and_bob(&host).await, host.client_with("admin").await);
    let hoard =
        "const all = new Uint8Array(48 << 20).fill(1); await new Promise(go => setTimeout(go, 1500)); text('held')";
    assert_has(result_of(&alice, script(json!([{ "exec": hoard }]))).await.text, "caller's memory limit of 16 MiB");
    assert_has(result_of(&bob, script(json!([{ "exec": hoard }]))).await.text, "held");

    let running = alice.run_turn(script(json!([{ "exec": PARK }, { "hang": 1 }])).conversation("k")).await.unwrap();
    let queued = alice.run_turn(Prompt::new("next").conversation("k").queue_if_busy()).await.unwrap();
    eventually(async || admin.list_cells().await.unwrap().iter().any(|cell| cell.caller == "alice")).await;
    let as_admin = async |words: &[&str]| {
        finish(
            cellhost().args(words).args(["--server", &host.url]).args(["--bearer-file", &tenants.files.path("admin")]),
            "",
        )
        .await
    };
    let (_, table, _) = as_admin(&["ps"]).await;
    for (turn, waits_for) in [(&queued, "the queue"), (&running, "Codex")] {
        let row = table.lines().find(|row| row.starts_with(turn.control().id())).unwrap_or_else(|| panic!("{table}"));
        assert!(row.contains("alice") && row.ends_with(waits_for), "{table}");
    }
    assert!(alice.kill_turn(running.control().id()).await.is_err());
    for turn in [queued, running] {
        let id = turn.control().id().to_owned();
        assert_eq!(as_admin(&["kill", &id]).await.0, 0);
        assert_eq!(soon(turn.finish()).await.unwrap().status, TurnStatus::Canceled);
        assert_refused(admin.kill_turn(id).await.unwrap_err(), Code::NOT_FOUND);
    }
    eventually(async || admin.list_cells().await.unwrap().is_empty()).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_audit_log_the_metrics_and_one_trace_say_who_ran_what() {
    let collector = FakeWeb::start(|_| Default::default()).await;
    let (tenants, mcp) =
        (Tenants::new("audit_log = 'audit'\nallow_mcp = '*'\nallow_tool = 'shell'").await, FakeMcp::start().await);
    let servers = listing(&tenants.files, &json!({ "fake": mcp.stdio() }));
    let flags = ["--metrics-listen=127.0.0.1:0", "--otel-trace-exporter", &collector.origin, "--mcp-config", &servers];
    let (host, mut log) = tenants.host(&flags).await;

    let source = "await tools.mine({v: 'PRIVATE'}); await tools.fake__echo({n: 1}); await tools.exec_command({cmd: 'true', login: false})";
    let prompt = script(json!([{ "exec": source }])).tool(Tool::new("mine", |_| async { Ok(json!(1)) }));
    let turn = host
        .client_with("alice")
        .await
        .run_turn(prompt.conversation("k").mcp_server("fake").shell(true))
        .await
        .unwrap();
    let id = turn.control().id().to_owned();
    soon(turn.finish()).await.unwrap();
    let metrics = http_get(&log.url_of("metrics").await, "/metrics").await;
    for line in [
        r#"cellhost_caller_turns_total{caller="alice",outcome="completed"} 1"#,
        r#"cellhost_caller_tokens_total{caller="alice",kind="input"} 40"#,
        r#"cellhost_caller_turn_calls_total{caller="alice",tool="fake/echo",outcome="completed"} 1"#,
        r#"cellhost_tokens_total{kind="input"} 40"#,
    ] {
        assert_has(&metrics, line);
    }
    host.stop().await;

    let audit = fs::read_to_string(tenants.files.path("audit")).unwrap();
    let lines: Vec<Value> = audit.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().all(|line| line["caller"] == "alice" && line["turn"] == id) && !audit.contains("PRIVATE"),
        "{audit}"
    );
    let summary = |line: &Value| ["event", "tool", "outcome"].map(|key| line[key].as_str().unwrap_or("-")).join(" ");
    let expected = [
        "call mine completed",
        "decision fake/echo allowed",
        "call fake/echo completed",
        "call codex:commandExecution completed",
        "turn - completed",
    ];
    assert_eq!(lines.iter().map(summary).collect::<Vec<_>>(), expected);
    assert_eq!((&lines[4]["tokens"]["total"], &lines[4]["model"]), (&json!(50), &json!("mock")));

    let mut spans = Vec::new();
    for batch in collector.seen.lock().iter().filter(|seen| seen.line == "POST /v1/traces") {
        let batch: Value = serde_json::from_str(&batch.body).unwrap();
        spans.extend(batch["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone());
    }
    let children = |parent: &Value| {
        spans
            .iter()
            .filter(|span| span["parentSpanId"] == parent["spanId"] && span["traceId"] == parent["traceId"])
            .collect::<Vec<_>>()
    };
    let cells = children(spans.iter().find(|span| span["name"] == "turn").unwrap());
    assert_eq!((cells.len(), &cells[0]["name"], children(cells[0]).len()), (1, &json!("cell"), 3));
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn codexs_own_servers_reach_only_the_callers_that_are_allowed_them() {
    let (tenants, mcp) = (Tenants::new("[callers.alice]\nallow_codex_mcp = true").await, FakeMcp::start().await);
    let server = toml::to_string(&json!({ "mcp_servers": { "of-codex": mcp.stdio() } })).unwrap();
    tenants.codex.edit_config(|config| {
        format!("{config}\n{}", server.replace("[mcp_servers.of-codex]", "[mcp_servers.of-codex]\nrequired = true"))
    });
    let (host, _log) = tenants.host(&[]).await;
    let (alice, bob) = alice_and_bob(&host).await;
    let listing = |serial: u8| {
        script(json!([{ "exec": format!("text(ALL_TOOLS.map(tool => tool.name)) // {serial}") }])).conversation("k")
    };
    for serial in 0..2 {
        let text = result_of(&bob, listing(serial).instructions(serial.to_string()).update_if_changed()).await.text;
        assert!(text.contains("Script completed") && !text.contains("whoami"), "{text}");
    }
    assert!(mcp.received("initialize", 0).await.is_empty());
    assert_has(result_of(&alice, listing(0)).await.text, "whoami");

    // Codex's own tools keep their results, so a failure resolves.
    mcp.script(|request| {
        let failure = json!({ "jsonrpc": "2.0", "id": request["id"], "result": { "content": [], "isError": true } });
        (request["method"] == "tools/call").then(|| failure.to_string().into())
    });
    let source = "text('resolved ' + (await tools[ALL_TOOLS.find(t => /whoami/.test(t.name)).name]({})).isError)";
    assert_has(result_of(&alice, script(json!([{ "exec": source }]))).await.text, "resolved true");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn two_hundred_conversations_of_ten_callers_run_at_once_and_each_turn_ends_once() {
    const CONVERSATIONS: usize = 200;
    let tenants = Tenants::new("audit_log = 'audit'").await;
    let (host, _log) = tenants.host(&[]).await;
    // No turn can end before all have called their tool.
    let (all_running, mut turns) = (std::sync::Arc::new(tokio::sync::Barrier::new(CONVERSATIONS)), JoinSet::new());
    for serial in 0..CONVERSATIONS {
        let (client, all_running) = (host.client_with(&format!("caller{}", serial % 10)).await, all_running.clone());
        let mine = Tool::new("mine", move |call| {
            let all_running = all_running.clone();
            async move { Ok((all_running.wait().await, json!({ "asked": call.input, "by": serial })).1) }
        });
        let source = format!("// @exec: {{\"yield_time_ms\": 600000}}\ntext(await tools.mine({{n: {serial}}}))");
        // The callers use the same keys.
        let prompt =
            script(json!([{ "exec": source }])).conversation((serial / 10).to_string()).request_id("r").tool(mine);
        turns.spawn(async move {
            let mut turn = client.run_turn(prompt).await.unwrap();
            let result = loop {
                match turn.next().await.unwrap() {
                    TurnEvent::Script { source: seen, .. } => assert_eq!(seen.lines().last(), source.lines().last()),
                    TurnEvent::Ended(result) => break result,
                    _ => {}
                }
            };
            assert_has(&result.text, &format!(r#"{{"asked":{{"n":{serial}}},"by":{serial}}}"#));
            turn.control().id().to_owned()
        });
    }
    let mut ids = tokio::time::timeout(std::time::Duration::from_secs(600), turns.join_all()).await.unwrap();
    assert_eq!(host.client_with("caller3").await.list_conversations(100, None).await.unwrap().conversations.len(), 20);
    host.stop().await;
    let audit = fs::read_to_string(tenants.files.path("audit")).unwrap();
    let endings =
        audit.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|line| line["event"] == "turn");
    let mut ended: Vec<_> = endings.map(|line| line["turn"].as_str().unwrap().to_owned()).collect();
    ended.sort();
    ids.sort();
    assert_eq!(ended, ids);
}
