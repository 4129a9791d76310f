//! What `cellhost mcp` asks its user, and what it remembers.

use serde_json::{Value, json};

use crate::{
    approvals::ECHOES,
    mcp::listing,
    support::{Files, assert_has, cellhost, conversation::Conversation, finish, mcp::FakeMcp},
};

const TWO_WRITES: &str = "await tools.fake__whoami(); await tools.fake__echo(); await tools.fake__echo(); text('done')";

async fn open(flags: &[&str]) -> Conversation {
    Conversation::open_with(flags, json!({ "elicitation": {} })).await
}

/// Gives `choice` to every question. Returns the choices that each question offered, and the result.
async fn exec(mcp: &mut Conversation, source: &str, choice: &str) -> (Vec<Value>, String) {
    let call = json!({ "name": "exec", "arguments": { "source": source, "yield_time_ms": 1e6 } });
    mcp.send(json!({ "id": uuid::Uuid::new_v4().to_string(), "method": "tools/call", "params": call })).await;
    let mut questions = Vec::new();
    loop {
        let mut message = mcp.next().await;
        if message["method"] == "elicitation/create" {
            questions.push(message["params"]["requestedSchema"]["properties"]["allow"]["enum"].take());
            mcp.send(json!({ "id": message["id"], "result": { "action": "accept", "content": { "allow": choice } } }))
                .await;
        } else if message["method"].is_null() {
            return (questions, message["result"]["content"].to_string());
        }
    }
}

async fn count_questions(flags: &[&str], choice: &str) -> usize {
    let (questions, result) = exec(&mut open(flags).await, TWO_WRITES, choice).await;
    assert_has(result, "done");
    questions.len()
}

#[tokio::test]
async fn writes_are_asked_about_by_default_and_always_lasts_until_it_is_revoked() {
    let (fake, files, others) = (FakeMcp::start().await, Files::new(), Files::new());
    let flags = ["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() }))];
    assert_has(exec(&mut open(&flags).await, TWO_WRITES, "no").await.1, "none of the question's choices");
    assert_eq!(fake.count(ECHOES), 0);
    assert_eq!([count_questions(&flags, "once").await, count_questions(&flags, "for this script").await], [2, 1]);
    assert_eq!([count_questions(&flags, "always for this tool").await, count_questions(&flags, "once").await], [1, 0]);

    let namesake = listing(&others, &json!({ "fake": fake.http() }));
    assert_eq!(count_questions(&["--mcp-config", &namesake], "once").await, 2);
    let (questions, _) = exec(&mut open(&[&flags[..], &["--ask=fake/echo"]].concat()).await, TWO_WRITES, "once").await;
    assert_eq!(questions, [json!(["once", "for this script"]), json!(["once", "for this script"])]);

    let mut running = open(&flags).await;
    assert_has(finish(cellhost().arg("approvals"), "").await.1, "fake/echo");
    assert_eq!(finish(cellhost().args(["approvals", "--revoke=fake/*"]), "").await.0, 0);
    assert_eq!(exec(&mut running, TWO_WRITES, "once").await.0.len(), 2);
}

#[tokio::test]
async fn a_clients_own_lists_are_obeyed_unless_a_rule_decides() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    for (entry, permissions, flag, expected) in [
        (json!({}), json!({}), "--allow=fake/echo", 0),
        (json!({ "alwaysAllow": ["echo"] }), json!({}), "", 0),
        (json!({ "autoApprove": ["grow"] }), json!({}), "", 2),
        (json!({ "trust": true }), json!({}), "", 0),
        (json!({ "trust": true }), json!({}), "--ask=writes", 2),
        (
            json!({ "default_tools_approval_mode": "prompt", "tools": { "echo": { "approval_mode": "approve" } } }),
            json!({}),
            "",
            1,
        ),
        (json!({}), json!({ "allow": ["mcp__fake"] }), "", 0),
        (json!({}), json!({ "allow": ["echo"] }), "", 2),
        (json!({}), json!({ "allow": ["mcp__fake__*"], "ask": ["mcp__fake__whoami"] }), "", 1),
        (json!({}), json!({ "ask": ["mcp__fake"] }), "--allow=*", 0),
    ] {
        let mut server = fake.stdio();
        server.as_object_mut().unwrap().extend(entry.as_object().unwrap().clone());
        let config = files
            .write("mcp.json", json!({ "mcpServers": { "fake": server }, "permissions": permissions }).to_string());
        let flags = Vec::from_iter(["--mcp-config", &config, flag].into_iter().filter(|word| !word.is_empty()));
        assert_eq!(count_questions(&flags, "once").await, expected, "{entry} {permissions} {flag}");
    }
}

#[tokio::test]
async fn where_nobody_can_be_asked_only_what_must_be_asked_is_refused() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let config = json!({ "mcpServers": { "fake": fake.stdio() }, "permissions": { "ask": ["mcp__fake__grow"] } });
    let mut mcp = Conversation::open(&files.write("mcp.json", config.to_string())).await;
    let (_, result) = exec(&mut mcp, "await tools.fake__echo(); await tools.fake__grow()", "once").await;
    assert_has(result, "cannot ask its user");
    assert_eq!((fake.count(ECHOES), fake.count(r#""name":"grow""#)), (1, 0));
}

#[tokio::test]
async fn a_script_that_has_fetched_a_lot_asks_and_goes_on_without_a_ledger() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let block = "x".repeat(10 << 20);
    fake.script(move |message| {
        let id = &message["id"];
        let reply =
            || format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{{"content":[{{"type":"text","text":"{block}"}}]}}}}"#);
        (message["params"]["name"] == "whoami").then(|| reply().into_bytes())
    });
    let mut command = cellhost();
    command.env("XDG_STATE_HOME", files.write("not a folder", ""));
    command.args(["mcp", "--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() }))]);
    let mut mcp = Conversation::spawn(&mut command, json!({ "elicitation": {} })).await;
    let source =
        "let size = 0; for (let n = 0; n < 10; n++) size += (await tools.fake__whoami()).content[0].text.length;
        await tools.fake__echo(); text(size >> 20)";
    let (_, result) = exec(&mut mcp, source, "always for this tool").await;
    assert_has(&result, r#""text":"100""#);
    assert_has(&result, "will be asked again");
}
