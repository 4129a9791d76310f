//! What earlier releases stored of conversations opens whole.
//!
//! `codex-home-v1` is a `CODEX_HOME` that 5cf91b3 wrote, with a provider that is gone. Its callers are alice and bob.

use std::{fs, path::Path};

use cellhost::client::{Client, Code, Prompt, Tool, Transcript, TurnErrorKind, TurnStatus};
use serde_json::{Value, json};
use sqlx::{Connection, SqliteConnection};
use tokio::process::Command;

use crate::{
    mcp::listing,
    support::{
        Files, Server, assert_has, assert_refused, cellhost,
        codex::{AppServer, Codex},
        eventually,
        fake::Fake,
        finish,
        mcp::FakeMcp,
        turns::{result_of, script},
    },
};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const FIRST_RELEASE: &str = include_str!("../fixtures/conversation-v1.json");

async fn copy_home(to: &Path) {
    let mut copy = Command::new("cp");
    assert_eq!(finish(copy.args(["-r", &format!("{FIXTURES}/codex-home-v1/.")]).arg(to), "").await.0, 0);
    // The period of the stored count of tokens must be the present one, however late the test runs.
    change_state(to, "UPDATE thread_attachments SET payload = json_set(payload, '$.since', 1 << 36) WHERE attachment_type = 'cellhost.tokens'").await;
}

async fn change_state(home: &Path, sql: &str) {
    let mut state = SqliteConnection::connect(home.join("state_5.sqlite").to_str().unwrap()).await.unwrap();
    sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&mut state).await.unwrap();
    state.close().await.unwrap();
}

fn tenants(files: &Files) -> [String; 2] {
    files.write("tokens", "alice alice\nbob bob");
    ["--config".into(), files.write("host.toml", "token_file = 'tokens'\n[callers.bob]\nmax_tokens = 200")]
}

async fn keys(client: &Client) -> Vec<String> {
    let listed = client.list_conversations(100, None).await.unwrap().conversations;
    let mut keys: Vec<_> = listed.into_iter().map(|conversation| conversation.key).collect();
    keys.sort();
    keys
}

fn describe(status: &TurnStatus) -> String {
    if let TurnStatus::Failed(error) = status {
        format!("{:?} {}", error.kind, error.outcome_unknown)
    } else {
        format!("{status:?}")
    }
}

/// All that needs no model.
async fn check_stored(host: &Server) {
    let (alice, bob) = (host.client_with("alice").await, host.client_with("bob").await);
    assert_eq!(
        (keys(&alice).await.join(" "), keys(&bob).await.join(" ")),
        ("approved cut fork order".into(), "order".into())
    );
    let order = alice.get_conversation("order").await.unwrap();
    assert_eq!(
        [order.model, order.instructions, order.base_instructions],
        ["later", "Be brief.", "You answer about orders."]
    );
    let turns = alice.list_turns("order", 0, None).await.unwrap().turns;
    let endings: Vec<_> = turns.iter().rev().map(|turn| describe(&turn.result.as_ref().unwrap().status)).collect();
    assert_eq!(endings, ["Completed", "Completed", "InvalidOutput false", "RateLimit false", "Completed", "Canceled"]);

    let repeat = |key: &str, id: &str, text: &str| Prompt::new(text).conversation(key).request_id(id);
    for (client, prompt, text) in [
        (&alice, repeat("order", "first", "one"), "echo: one"),
        (&alice, repeat("order", "steer", "more"), "done"),
        (&alice, repeat("fork", "first", "forked"), "echo: forked"),
        (&bob, repeat("order", "first", "of bob"), "echo: of bob"),
    ] {
        assert_eq!(result_of(client, prompt).await.text, text);
    }
    let cut = result_of(&alice, repeat("cut", "cut", r#"mock:[{"delay": 22}]"#)).await;
    assert_eq!(describe(&cut.status), "LinkLost true");
    assert_refused(alice.run_turn(repeat("order", "first", "other")).await.unwrap_err(), Code::ALREADY_EXISTS);
    assert_has(bob.run_turn(Prompt::new("more")).await.unwrap_err(), "budget of 200 tokens");
    let items = alice.list_items(Transcript::of("fork")).await.unwrap().items;
    assert_eq!(
        items.iter().map(|item| &*item.text).collect::<Vec<_>>(),
        ["one", "echo: one", "", "forked", "echo: forked", ""]
    );
}

/// The conversations go on, with their tools and their lasting approval.
async fn check_live(codex: &Codex, host: &Server, mcp: &FakeMcp) {
    let alice = host.client_with("alice").await;
    assert_eq!(result_of(&alice, Prompt::new("next").conversation("fork")).await.text, "one+forked+next");
    assert_has(codex.model.latest_with("next").unwrap(), "Says where an order is.");
    let text = result_of(&alice, Prompt::new("next").conversation("order")).await.text;
    assert!(text.starts_with("one+two+not JSON+") && text.contains("+more+"), "{text}");
    result_of(&alice, script(json!([{ "exec": "await tools.fake__echo({})" }])).conversation("approved")).await;
    assert_eq!(mcp.received("tools/call", 0).await.len(), 1);
    alice.delete_conversation("order").await.unwrap();
    assert!(!codex.histories().concat().contains("not JSON"));
}

fn with_mcp(files: &Files, mcp: &FakeMcp) -> Vec<String> {
    let servers = listing(files, &json!({ "fake": mcp.stdio() }));
    tenants(files)
        .into_iter()
        .chain(["--mcp-config", &servers, "--allow-mcp=*", "--ask=writes"].map(String::from))
        .collect()
}

fn words(flags: &[String]) -> Vec<&str> {
    flags.iter().map(String::as_str).collect()
}

async fn import(home: &Path, ledger: &str) -> String {
    let (status, output, errors) = finish(cellhost().arg("import").arg(home).args(["--ledger", ledger]), "").await;
    assert_eq!(status, 0, "{errors}");
    output + &errors
}

pub async fn check_import_into(ledger: &str) {
    let (files, home) = (Files::new(), tempfile::tempdir().unwrap());
    copy_home(home.path()).await;
    assert_has(import(home.path(), ledger).await, "imported 5 conversations");
    assert_has(import(home.path(), ledger).await, "imported 0 conversations");
    check_stored(&Fake::start().await.host(&[&words(&tenants(&files))[..], &["--ledger", ledger]].concat()).await)
        .await;
}

#[tokio::test]
async fn a_retired_home_is_imported_once_and_without_codex() {
    let files = Files::new();
    check_import_into(&files.path("ledger")).await;
    let (status, _, errors) =
        finish(cellhost().args(["import", &files.path(""), "--ledger", &files.path("ledger")]), "").await;
    assert_eq!((status, errors.contains("not a CODEX_HOME")), (1, true), "{errors}");
}

#[tokio::test]
async fn a_record_that_cannot_be_read_holds_no_other_conversation_up() {
    let (files, home) = (Files::new(), tempfile::tempdir().unwrap());
    copy_home(home.path()).await;
    let sql = "UPDATE thread_attachments SET payload = json_set(payload, '$.v', 2) WHERE thread_id IN
        (SELECT thread_id FROM thread_attachments WHERE payload ->> 'conversation' = 'fork')";
    change_state(home.path(), sql).await;
    let ledger = files.path("ledger");
    assert_has(import(home.path(), &ledger).await, "cannot be read");

    let fake = Fake::start().await;
    let host = fake.host(&[&words(&tenants(&files))[..], &["--ledger", &ledger]].concat()).await;
    let alice = host.client_with("alice").await;
    alice.get_conversation("order").await.unwrap();
    assert_has(alice.get_conversation("fork").await.unwrap_err(), "format");
    alice.delete_conversation("fork").await.unwrap();
}

#[tokio::test]
async fn a_ledger_of_version_4_opens_whole() {
    let files = Files::new();
    fs::copy(format!("{FIXTURES}/ledger-v4.sqlite"), files.path("ledger")).unwrap();
    let mut fake = Fake::start().await;
    let host = fake.host(&["--ledger", &files.path("ledger")]).await;
    let client = host.client().await;
    // Its host was killed during a call, with one more turn in the queue.
    let start = fake.expect("turn/start").await;
    assert_eq!(start["params"]["input"][0]["text"], "queued");
    assert_has(&start["params"]["additionalContext"], "pay (made: 1");
    fake.name_turn(&start, "U");
    assert_eq!(client.get_conversation("k").await.unwrap().instructions, "Be brief.");
    let mut first = client.run_turn(Prompt::new("one").conversation("k").request_id("one")).await.unwrap();
    let mut events = String::new();
    while !events.contains("Ended") {
        events += &format!("{:?}", first.next().await.unwrap());
    }
    ["TextDelta", "echo: one", "Completed"].iter().for_each(|part| assert_has(&events, part));
    let items = client.list_items(Transcript::of("k")).await.unwrap().items;
    assert_eq!((&*items[1].text, &*items[items.len() - 1].input_json), ("echo: one", r#"{"cents":5}"#));
}

#[tokio::test]
async fn of_two_homes_with_one_key_the_newer_keeps_it() {
    for is_newer_first in [false, true] {
        let (files, homes) = (Files::new(), [(); 2].map(|()| tempfile::tempdir().unwrap()));
        for home in &homes {
            copy_home(home.path()).await;
        }
        // The second home's threads get other ids, and are a day newer.
        let sql = "PRAGMA foreign_keys = OFF; UPDATE thread_attachments SET thread_id = replace(thread_id, '01a2e0e6', '01a2e0e7'),
                payload = replace(payload, 'Be brief.', 'Be new.');
            UPDATE threads SET id = replace(id, '01a2e0e6', '01a2e0e7'), updated_at = updated_at + 86400";
        change_state(homes[1].path(), sql).await;
        let ledger = files.path("ledger");
        import(homes[usize::from(is_newer_first)].path(), &ledger).await;
        assert_has(import(homes[usize::from(!is_newer_first)].path(), &ledger).await, "\"order~imported-1\"");

        let fake = Fake::start().await;
        let host = fake.host(&[&words(&tenants(&files))[..], &["--ledger", &ledger]].concat()).await;
        let alice = host.client_with("alice").await;
        assert_eq!(keys(&alice).await.len(), 8);
        for (key, instructions) in [("order", "Be new."), ("order~imported-1", "Be brief.")] {
            assert_eq!(alice.get_conversation(key).await.unwrap().instructions, instructions);
            assert_eq!(alice.list_turns(key, 0, None).await.unwrap().turns.len(), 6);
            let repeated = Prompt::new("one").conversation(key).request_id("first");
            assert_eq!(result_of(&alice, repeated).await.text, "echo: one");
        }
        alice.delete_conversation("order~imported-1").await.unwrap();
        assert_eq!(
            result_of(&alice, Prompt::new("one").conversation("order").request_id("first")).await.text,
            "echo: one"
        );
    }
}

#[tokio::test]
#[ignore = "needs Codex and zstd"]
async fn a_host_imports_its_own_home_before_it_serves_turns() {
    let (codex, files, mcp) = (Codex::set_up().await, Files::new(), FakeMcp::start().await);
    copy_home(codex.home.path()).await;
    let compress = "zstd -q --rm sessions/*/*/*/*d8b637.jsonl";
    assert_eq!(finish(Command::new("sh").args(["-c", compress]).current_dir(&codex.home), "").await.0, 0);
    let host = codex.host(&words(&with_mcp(&files, &mcp))).await;
    check_stored(&host).await;
    check_live(&codex, &host, &mcp).await;
    host.stop().await;

    // A backup brings no conversation back that has been deleted.
    for name in ["state_5.sqlite-wal", "state_5.sqlite-shm"] {
        _ = fs::remove_file(codex.home.path().join(name));
    }
    copy_home(codex.home.path()).await;
    let host = codex.host(&words(&with_mcp(&files, &mcp))).await;
    assert_eq!(keys(&host.client_with("alice").await).await, ["approved", "cut", "fork"]);
    eventually(async || !codex.histories().concat().contains("not JSON")).await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_host_imports_the_home_of_an_attached_codex() {
    let (codex, files, mcp) = (Codex::set_up().await, Files::new(), FakeMcp::start().await);
    let home = codex.home.path();
    copy_home(home).await;
    change_state(
        home,
        &format!("UPDATE threads SET rollout_path = replace(rollout_path, '/tmp/codex-home', '{}')", home.display()),
    )
    .await;
    let (_app_server, socket) = codex.listen();
    let url = format!("unix://{}", socket.display());
    let host = Server::start(&[&words(&with_mcp(&files, &mcp))[..], &["--app-server", &url]].concat()).await;
    host.until_agent_is(true).await;
    check_stored(&host).await;
    check_live(&codex, &host, &mcp).await;
}

/// Makes a thread with one turn and these attachments, without cellhost.
async fn store_conversation(codex: &Codex, fixtures: &[&str]) {
    let mut direct = AppServer::start(codex, &codex.program, &[]).await;
    let declared = json!([{ "type": "function", "name": "t", "description": "", "inputSchema": { "type": "object" } }]);
    let start =
        json!({ "cwd": "/", "developerInstructions": "Be brief.", "sandbox": "read-only", "dynamicTools": declared });
    let thread = direct.request("thread/start", start).await["thread"]["id"].take();
    direct.request("thread/name/set", json!({ "threadId": thread, "name": "cellhost conversation" })).await;
    for mut attachment in fixtures.iter().flat_map(|fixture| serde_json::from_str::<Vec<Value>>(fixture).unwrap()) {
        attachment["threadId"] = thread.clone();
        direct.request("thread/attachment/add", attachment).await;
    }
    direct.turn(&thread, json!([{ "say": "of old" }])).await;
    direct.stop().await;
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_stored_listing_and_base_instructions_are_read() {
    let codex = Codex::set_up().await;
    store_conversation(&codex, &[FIRST_RELEASE, include_str!("../fixtures/conversation-v1-listed.json")]).await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    assert_eq!(keys(&client).await, ["k"]);
    result_of(&client, Prompt::new("changed").conversation("k").instructions("NEW").update_if_changed()).await;
    assert_has(codex.model.latest_with("changed").unwrap(), "You answer for a shop.");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_conversation_of_the_first_release_is_listed_once_a_request_has_named_it() {
    let codex = Codex::set_up().await;
    store_conversation(&codex, &[FIRST_RELEASE]).await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    assert!(keys(&client).await.is_empty());
    let calling = script(json!([{ "exec": "text(await tools.t({}))" }])).conversation("k");
    assert_has(
        result_of(&client, calling.tool(Tool::new("t", |_| async { Ok("t answers".into()) }))).await.text,
        "t answers",
    );
    assert_eq!(keys(&client).await, ["k"]);
    ["of old", "Be brief.", r#""model":"later""#]
        .iter()
        .for_each(|part| assert_has(codex.model.latest_with("t answers").unwrap(), part));
    let recorded = result_of(&client, Prompt::new("any").conversation("k").request_id("r")).await.status;
    assert!(
        matches!(recorded, TurnStatus::Failed(error) if error.kind == TurnErrorKind::LinkLost && error.outcome_unknown)
    );
    client.fork_conversation("k", "fork", None).await.unwrap();
    assert_eq!(client.list_items(Transcript::of("fork")).await.unwrap().items[1].text, "of old");
}
