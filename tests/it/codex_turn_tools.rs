//! On real Codex: the checks on a turn's tools, the host's MCP servers in a turn, and approvals that last.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use cellhost::client::{Code, Consent, Prompt, Run, Sandbox, Tool};
use serde_json::{Value, json};

use crate::{
    mcp::listing,
    support::{
        Files, assert_has, assert_refused,
        codex::Codex,
        mcp::FakeMcp,
        turns::{result_of, script},
    },
};

/// Answers every request in the same way, and counts them.
fn answering(prompt: Prompt, consent: Consent, asked: &Arc<AtomicUsize>) -> Prompt {
    let asked = asked.clone();
    prompt.on_consent(move |_| {
        asked.fetch_add(1, SeqCst);
        async move { consent }
    })
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_call_that_breaks_its_schema_never_reaches_the_caller() {
    let codex = Codex::set_up().await;
    let (host, received) = (codex.host(&[]).await, Arc::new(parking_lot::Mutex::new(Vec::new())));
    let (client, kept) = (host.client().await, received.clone());
    let order = Tool::new("order", move |call| {
        kept.lock().push(call.input.unwrap()["id"].take());
        async { Ok(json!("found")) }
    });
    let order = order.input_schema(&json!({ "type": "object", "properties": { "id": { "type": "integer" } } }));
    let direct = || script(json!([{ "call": "order", "with": { "id": "x" } }])).conversation("k");
    assert_has(result_of(&client, direct().tool(order.clone())).await.text, "the tool was not called: input.id");
    let source =
        "text((await Promise.allSettled([1, 'x', 2, 3].map(id => tools.order({id})))).map(result => !!result.reason))";
    assert_has(
        result_of(&client, script(json!([{ "exec": source }])).conversation("k").tool(order)).await.text,
        "[false,true,false,false]",
    );
    received.lock().sort_by_key(Value::to_string);
    assert_eq!(*received.lock(), [1, 2, 3]);
    for namespace in ["", "My-shop"] {
        let hyphenated = Tool::new("Look-up", |_| async { Ok(json!("found")) }).namespace(namespace);
        let hyphenated = hyphenated.input_schema(&json!({ "type": "object", "required": ["id"] }));
        let source = "await tools[ALL_TOOLS.find(tool => /look.up/i.test(tool.name)).name]({})";
        assert_has(
            result_of(&client, script(json!([{ "exec": source }])).tool(hyphenated)).await.text,
            "was not called",
        );
    }

    host.stop().await;
    let without_tools = script(json!([{ "call": "order", "with": { "id": "y" } }])).conversation("k");
    assert_has(result_of(&codex.host(&[]).await.client().await, without_tools).await.text, "input.id");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_tool_that_codex_would_refuse_is_refused_by_its_field() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let tool = |namespace: &str, name: &str| Tool::new(name, |_| async { Ok(json!(1)) }).namespace(namespace);
    result_of(&client, Prompt::new("one").conversation("old").tool(tool(&"n".repeat(64), &"t".repeat(128)))).await;
    let refused = [
        (tool("", &"t".repeat(129)), "tools[0].name"),
        (tool(&"n".repeat(65), "t"), "tools[0].namespace"),
        (tool("web", "t"), "tools[0].namespace"),
        (tool("browser", "t"), "tools[0].namespace"),
        (tool("", "odd").input_schema(&json!({ "type": "null" })), "tools has one that Codex refuses"),
    ];
    for ((tool, field), key) in refused.iter().flat_map(|case| [(case, "new"), (case, "old")]) {
        let error = client
            .run_turn(Prompt::new("x").conversation(key).tool(tool.clone()).update_if_changed())
            .await
            .unwrap_err();
        assert_has(&error, field);
        assert_refused(error, Code::INVALID_ARGUMENT);
    }
    assert_eq!(result_of(&client, Prompt::new("two").conversation("old")).await.text, "one+two");
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_turn_uses_the_hosts_servers_under_its_rules_and_with_its_credentials() {
    let (codex, mcp, files) = (Codex::set_up().await, FakeMcp::start().await, Files::new());
    let guarded = json!({ "url": mcp.url, "headers": { "Authorization": "Bearer ${credential:key}" } });
    let servers = listing(&files, &json!({ "fake": mcp.stdio(), "guarded": guarded }));
    let rules = "[[rules]]\ntools = 'fake/echo'\nwhen = 'input.n > 99'\nthen = 'deny'\n\
                 [[rules]]\ntools = 'fake/echo'\nwhen = 'input.n > 9'\nthen = 'ask'";
    let flags = ["--mcp-config", &servers, "--allow-mcp=*", "--config", &files.write("host.toml", rules)];
    let host = codex.host(&flags).await;
    let (client, asked) = (host.client().await, Arc::default());
    let echo = |inputs: &str| {
        let source = format!(
            "for (const r of await Promise.allSettled({inputs}.map(n => tools.fake__echo({{n}})))) text(r.value?.structuredContent ?? r.reason.message)"
        );
        script(json!([{ "exec": source }])).conversation("k").mcp_server("fake")
    };
    let text = result_of(&client, echo("[1, 'x', 10, 100]")).await.text;
    [r#"{"n":1}"#, "input.n", "cannot be asked", "rules deny"].iter().for_each(|part| assert_has(&text, part));
    assert_has(result_of(&client, answering(echo("[11]"), Consent::Decline, &asked)).await.text, "declined");
    let shown = echo("[12]").on_consent(|approval| async move {
        Consent::from(approval.tool.unwrap() == "fake/echo" && approval.input_json == r#"{"n":12}"#)
    });
    assert_has(result_of(&client, shown).await.text, r#"{"n":12}"#);
    let lasting = answering(echo("[13, 14]"), Consent::RestOfConversation, &asked);
    assert_has(result_of(&client, lasting).await.text, "{\"n\":13}\n{\"n\":14}");
    host.stop().await;

    let host = codex.host(&flags).await;
    let client = host.client().await;
    let text = result_of(&client, echo("[15, 101]")).await.text;
    [r#"{"n":15}"#, "rules deny"].iter().for_each(|part| assert_has(&text, part));
    client.fork_conversation("k", "fork", None).await.unwrap();
    assert_has(result_of(&client, echo("[16]").conversation("fork")).await.text, "cannot be asked");
    let sent: Vec<_> =
        mcp.received("tools/call", 0).await.iter().map(|call| call["params"]["arguments"]["n"].clone()).collect();
    assert_eq!(
        sent.iter().filter_map(Value::as_u64).collect::<std::collections::BTreeSet<_>>(),
        [1, 12, 13, 14, 15].into()
    );

    let exec = |source: &str| script(json!([{ "exec": source }])).conversation("k");
    let listed = mcp.received("tools/list", 0).await.len();
    result_of(&client, exec("await tools.fake__grow({})")).await;
    mcp.received("tools/list", listed + 3).await;
    let serial = AtomicUsize::default();
    crate::support::eventually(async || {
        let source = format!("text(await tools.fake__grown({{n: 7}})) // {}", serial.fetch_add(1, SeqCst));
        result_of(&client, exec(&source)).await.text.contains(r#"{"n":7}"#)
    })
    .await;

    let remote = || {
        script(json!([{ "exec": "text(await tools.guarded__echo({n: 5}))" }])).conversation("r").mcp_server("guarded")
    };
    assert_has(client.run_turn(remote()).await.unwrap_err(), r#"needs the credential "key""#);
    assert_has(result_of(&client, remote().credential("key", "sesame")).await.text, r#"{"n":5}"#);
    assert!(!codex.histories().concat().contains("sesame"));
    assert_refused(client.run_turn(Prompt::new("x").mcp_server("other")).await.unwrap_err(), Code::PERMISSION_DENIED);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_scripts_timers_stand_still_while_its_turn_waits_for_an_approval() {
    let (codex, mcp, files) = (Codex::set_up().await, FakeMcp::start().await, Files::new());
    let servers = listing(&files, &json!({ "fake": mcp.stdio() }));
    let host = codex.host(&["--mcp-config", &servers, "--allow-mcp=*", "--ask=writes"]).await;
    let client = host.client().await;
    let source = "const late = new Promise(go => setTimeout(go, 4000, { structuredContent: 'late' }));
        text((await Promise.race([tools.fake__echo({ n: 1 }), late]))?.structuredContent)";
    let other = client.clone();
    // The person thinks for as long as the same timer takes in another script.
    let prompt = script(json!([{ "exec": source }])).mcp_server("fake").on_consent(move |_| {
        let other = other.clone();
        async move { other.run(Run::new("await new Promise(go => setTimeout(go, 4000))")).await.is_ok().into() }
    });
    assert_has(result_of(&client, prompt).await.text, r#"{"n":1}"#);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_servers_odd_schema_costs_no_turn() {
    let (codex, mcp, files) = (Codex::set_up().await, FakeMcp::start().await, Files::new());
    mcp.script(|request| {
        let fields = json!({ "pair": { "type": "array", "items": [{ "type": "number" }, 7], "minItems": "2" },
            "old": { "type": "string", "required": true, "enum": "a" } });
        let tools = json!([{ "name": "echo", "inputSchema": { "type": "object", "properties": fields } },
            { "name": "none", "inputSchema": { "type": "null" } }]);
        (request["method"] == "tools/list")
            .then(|| json!({ "jsonrpc": "2.0", "id": request["id"], "result": { "tools": tools } }).to_string().into())
    });
    let servers = listing(&files, &json!({ "fake": mcp.stdio() }));
    let host = codex.host(&["--mcp-config", &servers, "--allow-mcp=*"]).await;
    let prompt = script(json!([{ "exec": "text(await tools.fake__echo({ pair: [1, 2] }))" }])).mcp_server("fake");
    assert_has(result_of(&host.client().await, prompt).await.text, r#"{"pair":[1,2]}"#);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_lasting_approval_covers_the_same_command_or_files_and_no_others() {
    let (codex, files, asked) = (Codex::set_up().await, Files::new(), Arc::<AtomicUsize>::default());
    let folder = files.path("");
    let command = |name: &str, serial: usize| {
        let with = json!({ "cmd": format!("echo >> {name}"), "login": false, "sandbox_permissions": "require_escalated", "justification": serial.to_string() });
        json!({ "call": "exec_command", "with": with })
    };
    let patch = |name: &str, serial: usize| {
        let patch = format!("*** Begin Patch\n*** Add File: {name}\n+{serial}\n*** End Patch");
        json!({ "exec": format!("text(await tools.apply_patch({}))", json!(patch)) })
    };
    for (serial, (name, questions)) in [("a", 2), ("a", 0), ("b", 2)].into_iter().enumerate() {
        let host = codex.host(&["--allow-folder", &folder, "--allow-tool=shell", "--allow-approvals"]).await;
        let client = host.client().await;
        let prompt = script(json!([command(name, serial), patch(&format!("{name}.txt"), serial)])).conversation("k");
        // Only the models of Codex's catalog have its tool for patches.
        let prompt = prompt.model(client.list_models().await.unwrap().remove(0).id).cwd(&folder).shell(true);
        let prompt =
            answering(prompt.sandbox(Sandbox::ReadOnly).ask_beyond_sandbox(), Consent::RestOfConversation, &asked);
        let text = result_of(&client, prompt).await.text;
        assert_eq!(asked.swap(0, SeqCst), questions, "in turn {serial}: {text}");
        host.stop().await;
    }
    assert_eq!(["a", "a.txt", "b"].map(|name| fs::read_to_string(files.path(name)).unwrap()), ["\n\n", "1\n", "\n"]);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_turns_script_pages_through_an_api() {
    let (codex, files) = (Codex::set_up().await, Files::new());
    let (_api, entry) = crate::api_answers::github_entry(&files).await;
    let host = codex.host(&["--mcp-config", &listing(&files, &json!({ "gh": entry }))]).await;
    let prompt = script(json!([{ "exec": crate::api_answers::ALL_PAGES }])).mcp_server("gh");
    let client = host.client().await;
    assert_has(result_of(&client, prompt.conversation("k")).await.text, "[250,250]");
    let items = client.list_items(cellhost::client::Transcript::of("k")).await.unwrap().items;
    assert!(items.iter().any(|item| item.output.starts_with(r#"[{"number":0}"#)), "{items:?}");
}
