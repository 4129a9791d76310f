//! MCP over HTTP, and JWTs on both fronts.

use serde_json::{Value, json};

use crate::{
    mcp::listing,
    support::{
        Files, PARK, Server, assert_has, eventually, jwt::SigningKey, mcp::FakeMcp, quoted_after, try_cell,
        web::http_client,
    },
};

/// Returns the status, the session's id and the body.
async fn post(url: &str, headers: &[(&str, &str)], method: &str, params: Value) -> (u16, String, String) {
    let request = http_client()
        .post(url)
        .header("accept", "application/json, text/event-stream")
        .header("content-type", "application/json");
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let response = request
        .body(json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string())
        .send()
        .await
        .unwrap();
    let header = ["mcp-session-id", "www-authenticate"]
        .iter()
        .find_map(|name| response.headers().get(*name))
        .map(|value| value.to_str().unwrap().to_owned());
    (response.status().as_u16(), header.unwrap_or_default(), response.text().await.unwrap())
}

async fn initialize(url: &str, headers: &[(&str, &str)]) -> (u16, String, String) {
    post(
        url,
        headers,
        "initialize",
        json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": { "name": "t", "version": "1" } }),
    )
    .await
}

/// As a client of the newest revision.
async fn exec(url: &str, headers: &[(&str, &str)], params: Value) -> String {
    call(url, headers, "exec", params).await
}

async fn call(url: &str, headers: &[(&str, &str)], tool: &str, mut params: Value) -> String {
    params["name"] = tool.into();
    params["_meta"] = json!({ "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": { "elicitation": {} } });
    post(
        url,
        &[headers, &[("mcp-protocol-version", "2026-07-28"), ("mcp-method", "tools/call"), ("mcp-name", tool)]]
            .concat(),
        "tools/call",
        params,
    )
    .await
    .2
}

fn script(source: &str) -> Value {
    json!({ "arguments": { "source": source } })
}

#[tokio::test]
async fn a_session_belongs_to_its_caller_is_bounded_and_expires() {
    let files = Files::new();
    let flags = [
        "--mcp-listen=127.0.0.1:0",
        "--token-file",
        &files.write("tokens", "ann a\nbob b"),
        "--max-mcp-sessions=1",
        "--mcp-session-idle-time=3s",
    ];
    let (_server, mut log) = Server::start_logged(&flags).await;
    let (url, ann, bob) =
        (log.url_of("mcp").await + "/mcp", ("authorization", "Bearer a"), ("authorization", "Bearer b"));
    assert_eq!(initialize(&url, &[]).await.0, 401);
    assert_eq!(initialize(&url, &[ann, ("origin", "https://other.example")]).await.0, 403);
    assert_eq!(initialize(&url, &[ann, ("host", "other.example")]).await.0, 403);

    let (_, id, _) = initialize(&url, &[ann]).await;
    let call = async |who| {
        post(
            &url,
            &[who, ("mcp-session-id", &id)],
            "tools/call",
            json!({ "name": "exec", "arguments": { "source": "6 * 7" } }),
        )
        .await
    };
    assert_has(call(ann).await.2, "42");
    assert_eq!(call(bob).await.0, 404);
    let running = json!({ "name": "exec", "arguments": { "source": PARK, "yield_time_ms": 0 } });
    post(&url, &[ann, ("mcp-session-id", &id)], "tools/call", running).await;
    assert_has(initialize(&url, &[ann]).await.2, "caller's MCP sessions limit of 1");
    eventually(async || initialize(&url, &[ann]).await.0 == 200).await;
    assert_eq!(call(ann).await.0, 404);
}

#[tokio::test]
async fn refused_requests_and_abandoned_sessions_lock_nobody_out() {
    let (_server, mut log) = Server::start_logged(&["--mcp-listen=127.0.0.1:0"]).await;
    let url = log.url_of("mcp").await + "/mcp";
    let run = async |id: &str, source| {
        let call = json!({ "name": "exec", "arguments": { "source": source } });
        post(&url, &[("mcp-session-id", id)], "tools/call", call).await
    };
    let (oldest, used) = (initialize(&url, &[]).await.1, initialize(&url, &[]).await.1);
    let present = initialize(&url, &[]).await.1;
    let listening = http_client().get(&url).header("accept", "text/event-stream").header("mcp-session-id", &present);
    let _events = listening.send().await.unwrap().error_for_status().unwrap();
    for serial in 0..300 {
        let foreign = [[("origin", "https://other.example"), ("host", "other.example")][serial % 2]];
        assert_eq!(initialize(&url, &foreign).await.0, 403);
        exec(&url, &[foreign[0], ("x-cellhost-session", &serial.to_string())], script("")).await;
    }
    assert_eq!(run(&oldest, "").await.0, 200);

    for serial in 0..300 {
        assert_eq!(initialize(&url, &[]).await.0, 200, "{serial}");
        if serial == 150 {
            run(&used, "store('k', 'kept')").await;
        }
    }
    assert_eq!((run(&oldest, "").await.0, run(&present, "").await.0), (404, 200));
    assert_has(run(&used, "load('k')").await.2, "kept");
}

#[tokio::test]
async fn an_answer_is_good_once_and_only_from_whoever_was_asked() {
    let (fake, files) = (FakeMcp::start().await, Files::new());
    let servers = listing(
        &files,
        &json!({ "fake": { "url": fake.url, "headers": { "Authorization": "Bearer ${credential:word}" } } }),
    );
    let (_server, mut log) =
        Server::start_logged(&["--mcp-listen=127.0.0.1:0", "--mcp-config", &servers, "--ask=writes"]).await;
    let (url, word, wrong) = (
        log.url_of("mcp").await + "/mcp",
        [("X-Cellhost-Credential-Word", "sesame")],
        [("X-Cellhost-Credential-Word", "barley")],
    );
    let source = "store('k', 'mine'); await tools.fake__echo({ s: 'sesame' })";
    assert_has(exec(&url, &[], script(source)).await, "needs the credential");
    let asked = exec(&url, &word, script(source)).await;
    assert_has(exec(&url, &wrong, script(source)).await, "is down");

    let mut answer = script(source);
    answer["requestState"] = quoted_after(&asked, r#""requestState":""#).into();
    answer["inputResponses"] = json!({ "question": { "action": "accept" } });
    for (headers, expected) in [(&wrong, "not open"), (&word, "[redacted]"), (&word, "not open")] {
        assert_has(exec(&url, headers, answer.clone()).await, expected);
    }
    assert_eq!(fake.count(crate::approvals::ECHOES), 1);
}

#[tokio::test]
async fn without_a_handshake_only_those_who_name_a_session_share_it() {
    let start = async || {
        let (server, mut log) = Server::start_logged(&["--mcp-listen=127.0.0.1:0"]).await;
        (log.url_of("mcp").await + "/mcp", server)
    };
    let ((url, _first), (other_url, _second)) = (start().await, start().await);
    let stored = exec(&url, &[], script("store('k', 'mine')")).await;
    let session = quoted_after(&stored, r#"call exec with session \""#);
    let load = |session: &str| json!({ "arguments": { "source": "load('k')", "session": session } });
    assert_has(exec(&other_url, &[], load(session)).await, "mine");
    assert_has(exec(&url, &[], load("")).await, "nothing is stored in this session");
    assert_has(exec(&url, &[], load("default")).await, "an id that exec has returned");

    let named = [("x-cellhost-session", "ann")];
    exec(&url, &named, script("store('k', 'by header')")).await;
    assert_has(exec(&other_url, &named, script("load('k')")).await, "by header");

    let running = exec(&url, &[], script("yield_control(); text('private')")).await;
    let cell_id = quoted_after(&running, r#"cell_id \""#);
    let wait = async |id: &str| call(&url, &[], "wait", json!({ "arguments": { "cell_id": id } })).await;
    for guess in ["1", "2", &cell_id[..8], &cell_id[..cell_id.len() - 1]] {
        assert_has(wait(guess).await, "No script with that cell_id");
    }
    assert_has(wait(cell_id).await, "private");
}

#[tokio::test]
async fn only_a_sound_jwt_names_a_caller() {
    let [key, other] = [1, 2].map(SigningKey::new);
    let provider = key.provider().await;
    let (server, mut log) =
        Server::start_logged(&["--mcp-listen=127.0.0.1:0", "--jwt-issuer", &provider.origin, "--jwt-audience=cells"])
            .await;
    let url = log.url_of("mcp").await + "/mcp";
    let token = |key: &SigningKey, algorithm, (claim, value): (&str, Value)| {
        let mut claims = json!({ "iss": provider.origin, "aud": ["cells"], "sub": "ann", "exp": 1_u64 << 33 });
        claims[claim] = value;
        key.token(json!({ "alg": algorithm, "kid": "k" }), claims)
    };
    let mut tokens = vec![
        token(&key, "EdDSA", ("x", json!(0))),
        token(&other, "EdDSA", ("x", json!(0))),
        token(&key, "none", ("x", json!(0))),
        token(&key, "HS256", ("x", json!(0))),
    ];
    let faults = [
        ("exp", json!(1)),
        ("exp", json!(null)),
        ("nbf", json!(1_u64 << 33)),
        ("iss", json!("x")),
        ("aud", json!("x")),
        ("aud", json!(null)),
        ("sub", json!("")),
        ("cnf", json!({ "jkt": "a key" })),
    ];
    tokens.extend(faults.map(|fault| token(&key, "EdDSA", fault)));
    let claims = json!({ "iss": provider.origin, "aud": "cells", "sub": "ann", "exp": 1_u64 << 33 });
    tokens.push(key.token(json!({ "alg": "EdDSA", "kid": "for another algorithm" }), claims));
    for (index, token) in tokens.iter().enumerate() {
        assert_eq!(try_cell(&server.client_with(token).await, "").await.is_ok(), index == 0, "{index}");
        assert_eq!(
            initialize(&url, &[("authorization", &format!("Bearer {token}"))]).await.0,
            if index == 0 { 200 } else { 401 },
            "{index}"
        );
    }
    let challenge = initialize(&url, &[]).await.1;
    let metadata = http_client().get(challenge.split('"').nth(1).unwrap()).send().await.unwrap().text().await.unwrap();
    assert!(metadata.contains(&provider.origin) && metadata.contains(&url), "{metadata}");
}

#[tokio::test]
async fn a_host_on_a_unix_socket_ends_with_its_parent() {
    let files = Files::new();
    std::fs::create_dir(files.path("private")).unwrap();
    let mut shell = tokio::process::Command::new("sh");
    shell.args([
        "-c",
        r#""$0" serve --listen "grpc+unix://$1" --parent-pid $$ & wait"#,
        crate::support::BINARY,
        &files.path("private/socket"),
    ]);
    let mut parent = Server::spawn(shell.kill_on_drop(true)).await;
    assert_eq!(parent.run("text(1)").await.text(), "1");
    parent.process.kill().await.unwrap();
    eventually(async || !std::fs::exists(files.path("private")).unwrap()).await;
}

#[tokio::test]
#[ignore = "needs HAProxy"]
async fn behind_the_proxy_each_user_stays_with_one_of_three_replicas() {
    // The proxy's config has fixed ports, so each member takes a loopback address of its own.
    let (files, address) =
        (Files::new(), |member: usize| format!("127.19.{}.{}", std::process::id() % 256, member + 1));
    let tokens = files.write("tokens", (0..12).map(|user| format!("u{user} t{user}\n")).collect::<String>());
    let (mut proxy, mut replicas, url) =
        (tokio::process::Command::new("haproxy"), Vec::new(), format!("http://{}:8080/mcp", address(9)));
    for member in 0..3 {
        replicas.push(
            Server::start(&[
                "--token-file",
                &tokens,
                "--mcp-url",
                &url,
                &format!("--mcp-listen={}:8080", address(member)),
            ])
            .await,
        );
        proxy.env(format!("HOST_{member}"), address(member));
    }
    proxy
        .args(["-db", "-q", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/haproxy.cfg")])
        .envs([("BIND", &*address(9)), ("MCP_PORT", "8080")]);
    let _proxy = proxy.stderr(std::process::Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually(async || tokio::net::TcpStream::connect((address(9), 8080)).await.is_ok()).await;
    let home_of = async |token: (&str, &str), id: &str| {
        for member in 0..3 {
            let url = format!("http://{}:8080/mcp", address(member));
            if post(&url, &[token, ("mcp-session-id", id)], "ping", json!({})).await.0 == 200 {
                return Some(member);
            }
        }
        None
    };
    let mut homes = std::collections::BTreeMap::new();
    for user in 0..12 {
        let token = ("authorization", &*format!("Bearer t{user}"));
        let (_, id, _) = initialize(&url, &[token]).await;
        for _ in 0..3 {
            assert_eq!(post(&url, &[token, ("mcp-session-id", &id)], "ping", json!({})).await.0, 200);
        }
        homes.insert(home_of(token, &id).await.unwrap(), (user, id));
    }
    assert!(homes.len() > 1);

    // While a replica drains, new work goes elsewhere, and a running script can still be reached.
    let (member, (user, id)) = homes.pop_first().unwrap();
    let token = ("authorization", &*format!("Bearer t{user}"));
    let call = async |name: &str, arguments: Value| {
        post(&url, &[token, ("mcp-session-id", &id)], "tools/call", json!({ "name": name, "arguments": arguments }))
            .await
            .2
    };
    let source = "await new Promise(go => setTimeout(go, 1e6))";
    let running = call("exec", json!({ "source": source, "yield_time_ms": 1 })).await;
    let cell_id = quoted_after(&running, r#"cell_id \""#);
    let stored = exec(&url, &[token], script("store('k', 'kept')")).await;
    let loading = json!({ "arguments": { "source": "load('k')", "session": quoted_after(&stored, r#"session \""#) } });
    replicas[member].signal(replicas[member].pid, rustix::process::Signal::TERM);
    eventually(async || exec(&url, &[token], loading.clone()).await.contains("kept")).await;
    eventually(async || {
        let (status, id, _) = initialize(&url, &[token]).await;
        status == 200 && home_of(token, &id).await != Some(member)
    })
    .await;
    assert_has(exec(&url, &[token], loading).await, "kept");
    assert_has(call("wait", json!({ "cell_id": cell_id, "terminate": true })).await, "was stopped");
}
