//! On real Codex: the rules of a turn's scripts, and what the model is told of them.

use cellhost::client::{Client, Consent, Prompt, Tool, ToolFailure};
use serde_json::json;

use crate::{
    mcp::listing,
    support::{
        Files, Server, assert_has,
        codex::Codex,
        mcp::FakeMcp,
        shop::Shop,
        turns::{result_of, script},
    },
};

const OWN_RULES: &str = "resolve to their plain value";

fn with_tools(source: &str) -> Prompt {
    let echo = Tool::new("echo", |call| async { Ok(call.input.unwrap()["v"].take()) }).description("Repeats a value.");
    let fail = Tool::new("fail", |_| async { Err(ToolFailure::new("no funds").with("code", 402).into()) });
    script(json!([{ "exec": source }])).tool(echo).tool(fail)
}

/// What the model reads after Codex's own heading.
async fn output(client: &Client, prompt: Prompt) -> String {
    let text = result_of(client, prompt).await.text;
    text.split_once("Output:\n").unwrap_or_else(|| panic!("{text}")).1.trim().into()
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_callers_tool_gives_its_plain_value_or_throws() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    let values = r#"[0,false,"",null,"7",[],{},{"isError":true,"content":[]},{"structuredContent":1}]"#;
    for (source, expected) in [
        (&*format!("text(await Promise.all({values}.map(v => tools.echo({{v}}))))"), values),
        ("async function main() { for (const v of [1, 2]) text(await tools.echo({v})) } main()", "1\n2"),
        ("await tools.fail({}).then(() => 'refunded', e => [e.message, e.code])", r#"["no funds",402]"#),
        ("searchTools('repeats')[0].name + describeTool('echo').includes('Repeats a value')", "echotrue"),
    ] {
        assert_eq!(output(&client, with_tools(source)).await, expected, "{source}");
    }
    let outdated = output(&client, with_tools("text((await tools.echo({v: 5})).structuredContent)")).await;
    assert_has(outdated, "undefined\n[Note: The script read `.structuredContent`");
    assert!(codex.model.latest_with(OWN_RULES).is_some());
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_servers_tool_gives_its_whole_result_and_a_declined_call_throws() {
    let (codex, mcp, files) = (Codex::set_up().await, FakeMcp::start().await, Files::new());
    let host =
        codex.host(&["--mcp-config", &listing(&files, &json!({ "fake": mcp.stdio() })), "--ask=fake/grow"]).await;
    let client = host.client().await;
    let exec =
        |source| script(json!([{ "exec": source }])).mcp_server("fake").on_consent(|_| async { Consent::Decline });
    let whole = "const r = await tools.fake__echo({n: 0}); text(r); text(r.content[0].text)";
    assert_eq!(output(&client, exec(whole)).await, "{\"structuredContent\":{\"n\":0}}\n{\"n\":0}");
    let declined = output(&client, exec("await tools.fake__grow({}); text('refunded')")).await;
    assert!(declined.contains("declined") && !declined.contains("refunded"), "{declined}");

    mcp.script(|request| {
        let result = json!({ "content": [{ "type": "text", "text": "no dir" }], "isError": true });
        (request["method"] == "tools/call").then(|| json!({ "id": request["id"], "result": result }).to_string().into())
    });
    let failed = exec("await tools.fake__echo({}).catch(e => [e.message, e.result.isError])");
    assert_eq!(output(&client, failed).await, r#"["no dir",true]"#);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_turns_scripts_have_their_slips_caught_and_reuse_their_calls() {
    let (codex, shop, mcp, files) = (Codex::set_up().await, Shop::default(), FakeMcp::start().await, Files::new());
    let (servers, module) = (listing(&files, &json!({ "fake": mcp.stdio() })), files.write("m.js", "export default 7"));
    let host = codex.host(&["--mcp-config", &servers, &format!("--module=seven={module}")]).await;
    let client = host.client().await;
    let exec = |source| {
        let tools = shop.tools().into_iter().filter(|tool| !format!("{tool:?}").contains("pay"));
        tools.fold(script(json!([{ "exec": source }])), Prompt::tool).mcp_server("fake").conversation("c")
    };
    for (source, part, calls) in [
        ("await tools.echo({}); await tools.edit({dry_run: true})", "did you mean dryRun?", 0),
        ("await tools.echo({}); await tools.fake__echo({n: '1'})", "Nothing was run", 0),
        ("await tools.mail({to: `${(await tools.user({})).mail}`})", "made from the field", 1),
        (
            "await tools.echo(await tools.find({}))",
            r#"{"id":9007199254740993,"huge":-123456789012345678901234567890}"#,
            2,
        ),
        ("(await tools.fake__echo({n: require('seven')})).data", r#"{"n":7}"#, 0),
        ("await tools.mail({to: 'a'}); oops()", "reuseFinishedCalls()", 1),
        ("reuseFinishedCalls(); await tools.mail({to: 'a'})", "1 of 1 finished calls were reused", 0),
    ] {
        assert_has(output(&client, exec(source)).await, part);
        assert_eq!(shop.take_calls().len(), calls, "{source}");
    }
    assert!(codex.model.latest_with("can import these modules: seven").is_some());
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn the_model_is_told_the_rules_once_and_the_transcript_lacks_them() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let client = host.client().await;
    for word in ["one", "two"] {
        result_of(&client, Prompt::new(word).conversation("k")).await;
    }
    assert_eq!(codex.model.latest_with("two").unwrap().matches(OWN_RULES).count(), 1);
    assert!(
        !format!("{:?}", client.list_items(cellhost::client::Transcript::of("k")).await.unwrap()).contains(OWN_RULES)
    );
    client.compact_conversation("k").await.unwrap();
    result_of(&client, Prompt::new("three").conversation("k")).await;
    assert_eq!(codex.model.latest_with("three").unwrap().matches(OWN_RULES).count(), 1);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn an_attached_codex_has_the_rules_of_the_host_that_runs_its_cells() {
    for runs_here in [true, false] {
        let codex = Codex::set_up().await;
        let host = Server::start(&["--app-server", &format!("unix://{}", codex.socket().display())]).await;
        let _app_server = codex.listen_with(&["--code-mode-host", &host.url][..if runs_here { 2 } else { 0 }]);
        host.until_agent_is(true).await;
        let source =
            "const r = await tools.echo({v: 0}); text(typeof r == 'object' ? [r.isError, r.structuredContent] : r)";
        assert_eq!(output(&host.client().await, with_tools(source)).await, if runs_here { "0" } else { "[false,0]" });
        assert_eq!(codex.model.latest_with(OWN_RULES).is_some(), runs_here);
        assert_eq!(
            codex.model.latest_with("Repeats a value.\\n\\nIn a script, this resolves to an MCP result").is_some(),
            !runs_here
        );
    }
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_failed_call_says_whether_it_was_sent() {
    let codex = Codex::set_up().await;
    let host = codex.host(&[]).await;
    let lookalike = Tool::new("bank", |_| async { Err("the tool was not called by the bank yet".into()) });
    let unsure = Tool::new("unsure", |_| async { Err(ToolFailure::unknown("no answer").into()) });
    let strict =
        Tool::new("strict", |_| async { Ok(json!(1)) }).input_schema(&json!({ "type": "object", "required": ["n"] }));
    let source = "await Promise.all([tools.bank({}), tools.unsure({}), tools.strict({})].map(call => call.catch(e => e.delivery)))";
    let prompt = script(json!([{ "exec": source }])).tool(lookalike).tool(unsure).tool(strict);
    assert_eq!(output(&host.client().await, prompt).await, r#"["failed","unknown","not_sent"]"#);
}

#[tokio::test]
#[ignore = "needs Codex"]
async fn a_conversations_store_outlives_the_host_and_ends_with_the_conversation() {
    let codex = Codex::set_up().await;
    let exec = |key: &str, source: &str| script(json!([{ "exec": source }])).conversation(key);
    let host = codex.host(&[]).await;
    output(&host.client().await, exec("mine", "store('k', 'kept'); text('stored')")).await;
    host.stop().await;

    let host = codex.host(&[]).await;
    let client = host.client().await;
    assert_eq!(output(&client, exec("mine", "text(load('k'))")).await, "kept");
    assert_has(output(&client, exec("other", "text(load('k'))")).await, "undefined\n[Note:");
    client.delete_conversation("mine").await.unwrap();
    assert_has(output(&client, exec("mine", "text(load('k'))")).await, "undefined\n[Note:");
}
