//! MCP servers behind sessions and runs.

use cellhost::client::{Client, Code, Execute, Observation, Resume, Run, Session, State, Tool};
use serde_json::{Value, json};

use crate::runs::{calls, resume};
use crate::support::{
    BINARY, Files, Server, Stream, assert_has, assert_refused, cellhost, eventually, finish, is_alive,
    mcp::FakeMcp,
    said, soon,
    v1::{self, session_request::Request},
};

pub fn listing(files: &Files, servers: &Value) -> String {
    files.write("mcp.json", json!({ "mcpServers": servers }).to_string())
}

pub async fn host_of(fake: &FakeMcp, flags: &[&str]) -> Server {
    let files = Files::new();
    Server::start(&[&["--mcp-config", &listing(&files, &json!({ "fake": fake.stdio() }))], flags].concat()).await
}

pub async fn open(client: &Client) -> Session {
    client.session().mcp_server("*").open().await.unwrap()
}

#[tokio::test]
async fn the_host_makes_the_calls_and_the_caller_sees_them() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &[]).await;
    let mut stream = Stream::open(&server).await;
    stream.send(Request::Open(v1::OpenRequest { mcp_servers: vec!["fake".into()], ..Default::default() })).await;
    stream.opened().await;
    let source = "const hung = tools.fake__hang(); text(await tools.fake__echo({ n: 1 })); yield_control();
        await new Promise(resolve => setTimeout(resolve, 1)); await tools.fake__echo({ n: 'x' }).catch(() => text('refused'))";
    stream.send(Request::Execute(v1::ExecuteRequest { source: Some(source.into()), ..Default::default() })).await;
    // A half-close fails only the caller's own tools.
    stream.half_close();
    stream.started().await;
    let (hung, echoed) = (stream.call().await, stream.call().await);
    assert!(echoed.answered_by_host && (&*echoed.namespace, &*echoed.name, echoed.sequence) == ("fake", "echo", 2));
    assert_eq!(stream.outcome().await.summary(), r#"YIELDED {"structuredContent":{"n":1}}"#);
    assert_eq!(stream.cancelled().await.invocation_id, hung.invocation_id);
    assert!(stream.outcome().await.summary().starts_with("COMPLETED refused|[Note: "));

    let (calls, cancelled) =
        (fake.received(&hung.invocation_id, 1).await, fake.received("notifications/cancelled", 1).await);
    assert_eq!(cancelled[0]["params"]["requestId"], calls[0]["id"]);
    assert_has(said(&server.session().await, "tools.fake__echo()").await, "is not a function");
}

#[tokio::test]
async fn a_caller_can_neither_answer_an_mcp_call_nor_shadow_its_tool() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &[]).await;
    let shadowing = server.client().await.session().mcp_server("fake").tool(Tool::declared("fake__echo"));
    assert_has(shadowing.open().await.unwrap_err(), "tools[0].name collides with an MCP tool");

    let mut stream = Stream::open(&server).await;
    stream.send(Request::Open(v1::OpenRequest { mcp_servers: vec!["*".into()], ..Default::default() })).await;
    stream.opened().await;
    stream
        .send(Request::Execute(v1::ExecuteRequest {
            source: Some("await tools.fake__hang()".into()),
            ..Default::default()
        }))
        .await;
    stream.started().await;
    let call = stream.call().await;
    stream.answer(&call, "1").await;
    assert_has(stream.refused().await.message, "the host answers itself");
}

#[tokio::test]
async fn pages_changes_deadlines_and_deaths_are_handled() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--mcp-call-timeout", "2s"]).await;
    let (seen, watched) = tokio::sync::watch::channel(String::new());
    let builder =
        server.client().await.session().mcp_server("fake").on_mcp_call(move |call| drop(seen.send_replace(call.name)));
    let session = builder.open().await.unwrap();
    let grown = said(&session, "text(ALL_TOOLS.length); await tools.fake__grow()").await;
    assert_has(&grown, "5\n[Note: The tools of the server \"fake\" have changed with the call to grow");
    assert_has(grown, "the next script has them. New: tools.fake__grown.");
    assert_eq!(*watched.borrow(), "grow");
    eventually(async || said(&session, "text(await tools.fake__grown({ n: 2 }))").await.contains(r#"{"n":2}"#)).await;

    let hanging = Execute::new("await tools.fake__hang()").observation(Observation::default().until_pending());
    let State::Failed(error) = session.execute(hanging).await.unwrap().wait().await.unwrap().state else { panic!() };
    assert_has(error, "did not answer within the MCP call limit of 2s");
    fake.received("notifications/cancelled", 1).await;

    assert_has(said(&session, "await tools.fake__die()").await, "was lost; the call may have had its effect");
    assert_has(said(&session, "text(await tools.fake__whoami())").await, r#""connection":2"#);
    assert_eq!(fake.received(r#""name":"die""#, 1).await.len(), 1);
}

#[tokio::test]
async fn each_caller_has_its_own_process_and_only_its_own_tools() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    listing(&files, &json!({ "fake": fake.stdio() }));
    files.write("tokens", "ann token-of-ann-0123456789\nbob token-of-bob-0123456789\neve token-of-eve-0123456789\n");
    let config = "token_file = 'tokens'\nmcp_config = 'mcp.json'\n[callers.ann]\nallow_mcp = ['*']\n[callers.bob]\nallow_mcp = ['fake/whoami']";
    let arguments = ["serve", "--listen=grpc://127.0.0.1:0", "--config", &files.write("cellhost.toml", config)];
    let server = Server::spawn(cellhost().args(arguments).env("SECRET", "the host's")).await;
    let client = async |name| {
        Client::builder(&server.url).bearer_token(format!("token-of-{name}-0123456789")).connect().await.unwrap()
    };
    let (ann, bob, eve) = (client("ann").await, client("bob").await, client("eve").await);

    let who = "text([ALL_TOOLS.length, (await tools.fake__whoami?.())?.structuredContent.connection])";
    for (client, expected) in [(&ann, "[5,1]"), (&bob, "[1,2]"), (&ann, "[5,1]"), (&eve, "[0,null]")] {
        assert_eq!(said(&open(client).await, who).await, expected);
    }
    assert_refused(eve.session().mcp_server("fake").open().await.unwrap_err(), Code::PERMISSION_DENIED);
    assert!(fake.received("secret", 2).await.iter().all(|told| told["secret"] == ""));

    // Ann's run has her tools in it, and her process is waiting.
    let source = "await tools.ask(); text(await tools.fake__echo().then(() => 'called', error => error.message))";
    let paused = ann.run(Run::new(source).tool(Tool::declared("ask")).mcp_server("fake")).await.unwrap();
    let answered = resume(&paused).output(&calls(&paused)[0].invocation_id, &json!(0));
    for bearer in [&bob, &eve] {
        assert_refused(bearer.resume(answered.clone()).await.unwrap_err(), Code::NOT_FOUND);
    }
    assert_eq!(ann.resume(answered).await.unwrap().outcome.text(), "called");
    assert_eq!(fake.received(r#""name":"echo""#, 1).await.len(), 1);
}

#[tokio::test]
async fn timers_fire_once_each_among_a_stream_of_results() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &[]).await;
    // The cell is seldom idle, and is often told of a timer while it is busy.
    let source = "const ticks = [], began = performance.now(); const timer = setInterval(() => ticks.push(performance.now() - began), 20);
        await Promise.all(Array.from({ length: 8 }, async () => {
            while (ticks.length < 8) { await tools.fake__echo(); for (const from = Date.now(); Date.now() < from + 3; ); }
        }));
        clearInterval(timer); text(ticks.every((at, index) => at >= 20 * index + 19))";
    for run in [Run::new(source), Run::new(source).tool(Tool::declared("unused"))] {
        assert_eq!(soon(server.client().await.run(run.mcp_server("fake"))).await.unwrap().outcome.text(), "true");
    }
}

#[tokio::test]
async fn a_server_that_failed_is_tried_again_without_holding_sessions_up() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let (mut entry, gate) = (fake.stdio(), files.path("gate"));
    // It fails the first time, and then hangs until the gate has something in it.
    let script = format!("[ -e {gate} ] || {{ touch {gate}; exit; }}; until [ -s {gate} ]; do sleep 0.01; done; ");
    entry["args"][1] = (script + entry["args"][1].as_str().unwrap()).into();
    let server =
        Server::start(&["--mcp-config", &listing(&files, &json!({ "fake": entry })), "--mcp-start-timeout=1h"]).await;
    let client = server.client().await;
    let session = open(&client).await;
    eventually(async || {
        said(&open(&client).await, "text(ALL_TOOLS)").await == "[]" && server.children("bash").into_iter().any(is_alive)
    })
    .await;
    files.write("gate", "open");
    eventually(async || said(&session, "text(ALL_TOOLS.length)").await == "5").await;
}

#[tokio::test]
async fn a_run_waits_for_its_mcp_calls_and_never_repeats_them() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--max-kept-runs", "0"]).await;
    let client = server.client().await;
    let source = "const asked = tools.ask(); const first = await tools.fake__echo({ n: 1 });
        text(await tools.fake__echo({ n: await asked })); text(first)";
    let paused = client.run(Run::new(source).tool(Tool::declared("ask")).mcp_server("fake")).await.unwrap();
    let State::Pending(calls) = &paused.outcome.state else { panic!("{paused:?}") };
    assert_eq!((calls.len(), paused.mcp_calls[0].input_json.as_deref()), (1, Some(r#"{"n":1}"#)));

    let resume = Resume::new(paused.continuation.unwrap()).output(&calls[0].invocation_id, &json!(2));
    let (once, again) = (client.resume(resume.clone()).await.unwrap(), client.resume(resume).await.unwrap());
    assert_eq!(once.outcome.text(), "{\"structuredContent\":{\"n\":2}}\n{\"structuredContent\":{\"n\":1}}");
    assert_eq!(fake.received(r#"{"n":1}"#, 1).await.len(), 1);
    assert_eq!((again.outcome.text(), again.mcp_calls), (once.outcome.text(), Vec::new()));
    assert_eq!(fake.count(&once.mcp_calls[0].invocation_id), 1);
}

#[tokio::test]
async fn servers_come_from_either_file_and_one_that_is_down_spoils_nothing() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let json = json!({ "mcpServers": {
        "down": { "command": "sh", "args": ["-c", "echo no such key >&2"], "autoApprove": [] },
        "off": { "command": "false", "disabled": true },
    } });
    files.write("mcp.json", format!("\u{FEFF}{json:#}\n\n").replace('\n', "\r\n"));
    let config = format!(
        "mcp_config = 'mcp.json'\n[mcp_servers.web]\nurl = '{}'\nheaders.Authorization = 'Bearer ${{WORD}}'",
        fake.url
    );
    let (server, mut log) =
        Server::spawn_logged(cellhost().env("WORD", "sesame"), &["--config", &files.write("c.toml", config)]).await;
    let client = server.client().await;
    assert_has(said(&open(&client).await, "text(await tools.web__echo({ n: 31337 }))").await, "31337");
    assert_has(said(&open(&client).await, "await tools.web__die()").await, "refused the call: HTTP 429");
    assert_has(said(&open(&client).await, "text(await tools.web__whoami())").await, "connection");
    assert_eq!(fake.received(r#""method":"initialize""#, 1).await.len(), 1);
    assert_refused(client.session().mcp_server("down").open().await.unwrap_err(), Code::UNAVAILABLE);
    assert_refused(client.session().mcp_server("off").open().await.unwrap_err(), Code::PERMISSION_DENIED);
    log.find("no such key").await;
    server.stop().await;
    assert!(
        !log.whole()
            .await
            .iter()
            .any(|entry| entry.to_string().contains(":31337") || entry.to_string().contains("sesame"))
    );

    for (config, problem) in [
        ("[mcp_servers.a]\ncomand = 'x'", "line 2: \"comand\" is no setting of an MCP server"),
        ("[mcp_servers.a]\ncommand = 'x'\nargs = 'y'", "line 3: \"args\" must be a list of strings"),
        ("[mcp_servers.a]\nargs = []", "\"a\": it needs either a command or a url"),
        ("allow_mcp = ['typo']", "\"typo\" is allowed, but not listed"),
    ] {
        assert_has(finish(cellhost().args(["serve", "--config", &files.write("c.toml", config)]), "").await.2, problem);
    }
}

#[tokio::test]
async fn an_idle_server_is_stopped() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &["--mcp-idle-time", "20ms"]).await;
    drop(open(&server.client().await).await);
    fake.received("closed", 1).await;
}

#[tokio::test]
async fn a_server_without_the_handshake_is_discovered_and_subscribed_to() {
    let (fake, files, inner) = (FakeMcp::start().await, Files::new(), Files::new());
    // `cellhost mcp` speaks both generations of the protocol, so this refuses the older one for it.
    let gate = r#"read -r first; case $first in
        *'"initialize"'*) id=${first#*\"id\":}; echo '{"jsonrpc":"2.0","id":'"${id%%,*}"',"error":{"code":-32601,"message":"no"}}'; cat >/dev/null;;
        *) { echo "$first"; cat; } | "$0" mcp --mcp-config "$1";; esac"#;
    let modern =
        json!({ "command": "bash", "args": ["-c", gate, BINARY, listing(&inner, &json!({ "fake": fake.stdio() }))] });
    let server = Server::start(&["--mcp-config", &listing(&files, &json!({ "inner": modern }))]).await;
    let session = open(&server.client().await).await;
    assert_has(
        said(&session, "content((await tools.inner__exec({ source: 'await tools.fake__grow(); return 42' })).content)")
            .await,
        "42",
    );
    eventually(async || said(&session, "text(ALL_TOOLS[0].description)").await.contains("fake__grown")).await;
}

#[tokio::test]
async fn a_script_is_told_when_its_server_has_restarted() {
    let fake = FakeMcp::start().await;
    let server = host_of(&fake, &[]).await;
    let (session, source) = (open(&server.client().await).await, "await tools.fake__whoami(); text('done')");
    assert_eq!(said(&session, source).await, "done");
    said(&session, "await tools.fake__die()").await;
    assert_has(said(&session, source).await, "done\n[Note: The server \"fake\" had restarted");
    assert_eq!(said(&session, source).await, "done");
}
