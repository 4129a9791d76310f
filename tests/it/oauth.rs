//! An MCP server behind OAuth.

use std::{
    os::unix::fs::PermissionsExt,
    process::Stdio,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use axum::response::{IntoResponse, Redirect};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::{
    mcp::{listing, open},
    support::{
        Files, Server, assert_has, cellhost, said, soon,
        web::{FakeWeb, http_client, json_response},
    },
};

/// It is its own authorization server. A token is `token-USER-GENERATION`, and only the present generation is good.
/// From generation 3 on, it renews no token. Its tool `me` says whose token it got, and repeats the token.
pub async fn guarded_server() -> (FakeWeb, Arc<AtomicU64>) {
    let generation = Arc::<AtomicU64>::default();
    let present = generation.clone();
    let server = FakeWeb::start(move |seen| {
        let (origin, generation, path) = (seen.origin(), present.load(SeqCst), seen.route());
        let field = |name| seen.field(name);
        let message: Value = serde_json::from_str(&seen.body).unwrap_or_default();
        let user = seen
            .header("authorization")
            .strip_prefix("Bearer token-")
            .and_then(|rest| rest.strip_suffix(&format!("-{generation}")));
        json_response(
            200,
            match path {
                "GET /.well-known/oauth-protected-resource/mcp" => {
                    json!({ "resource": format!("{origin}/mcp"), "authorization_servers": [origin] })
                }
                "GET /.well-known/oauth-authorization-server" => json!({
                    "issuer": origin, "authorization_endpoint": format!("{origin}/authorize"), "token_endpoint": format!("{origin}/token"),
                    "registration_endpoint": format!("{origin}/register"), "response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"],
                }),
                "POST /register" => json!({ "client_id": "c", "redirect_uris": message["redirect_uris"] }),
                "GET /authorize" => {
                    return Redirect::to(&format!(
                        "{}?code={}&state={}",
                        field("redirect_uri"),
                        field("user"),
                        field("state")
                    ))
                    .into_response();
                }
                "POST /token" => {
                    let renewed = if generation < 3 { field("refresh_token") } else { String::new() };
                    let user = field("code")
                        + &renewed
                        + if seen.header("authorization") == "Basic czpodXNo" { "service" } else { "" };
                    if user.is_empty() {
                        return json_response(400, json!({ "error": "invalid_grant" }));
                    }
                    json!({ "access_token": format!("token-{user}-{generation}"), "token_type": "bearer", "refresh_token": (user != "service").then_some(user) })
                }
                "POST /mcp" if user.is_some() => json!({ "jsonrpc": "2.0", "id": message["id"], "result": {
                "tools": [{ "name": "me", "inputSchema": {}, "annotations": { "readOnlyHint": true } }], "structuredContent": [user, seen.header("authorization")],
            } }),
                _ => return json_response(if path.ends_with(" /mcp") { 401 } else { 404 }, "{}"),
            },
        )
    });
    (server.await, generation)
}

/// Plays the user's browser.
pub async fn log_in(flags: &[&str], user: &str) {
    let mut login =
        cellhost().args(["login", "crm"]).args(flags).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let page = soon(BufReader::new(login.stdout.take().unwrap()).lines().next_line()).await.unwrap().unwrap();
    http_client().get(format!("{page}&user={user}")).send().await.unwrap();
    assert!(soon(login.wait()).await.unwrap().success());
}

#[tokio::test]
async fn a_login_is_private_is_renewed_and_says_when_it_has_expired() {
    let ((crm, generation), files) = (guarded_server().await, Files::new());
    let url = format!("{}/mcp", crm.origin);
    let service =
        json!({ "url": url, "oauth": { "grant": "client_credentials", "client_id": "s", "client_secret": "hush" } });
    let flags = [
        "--mcp-config",
        &listing(&files, &json!({ "crm": { "url": url }, "bot": service })),
        "--login-folder",
        &files.path("logins"),
    ];
    assert_has(
        Server::start(&flags).await.client().await.session().mcp_server("crm").open().await.unwrap_err(),
        "run `cellhost login crm`",
    );
    log_in(&flags, "ann").await;
    for file in std::fs::read_dir(files.path("logins")).unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }

    let (server, log) = Server::start_logged(&flags).await;
    let session = open(&server.client().await).await;
    for next in 1..=3 {
        let source = "for (const me of [tools.crm__me, tools.bot__me]) text((await me()).structuredContent.join())";
        assert_eq!(said(&session, source).await, "ann,Bearer [redacted]\nservice,Bearer [redacted]");
        generation.store(next, SeqCst);
    }
    assert_has(said(&session, "await tools.crm__me()").await, "run `cellhost login crm`");
    server.stop().await;
    assert!(!Value::from(log.whole().await).to_string().contains("token-"));
}

#[tokio::test]
async fn the_operators_login_is_shared_only_on_request() {
    let ((crm, _), files) = (guarded_server().await, Files::new());
    let servers = listing(&files, &json!({ "crm": { "url": format!("{}/mcp", crm.origin) } }));
    let flags = ["--mcp-config", &servers, "--login-folder", &files.path("logins")];
    log_in(&flags, "operator").await;
    let tokens = ["--token-file", &files.write("tokens", "ann a"), "--allow-mcp=*"];
    let server = Server::start(&[&flags[..], &tokens].concat()).await;
    let refusal = server.client_with("a").await.session().mcp_server("crm").open().await.unwrap_err();
    assert_has(refusal, "run `cellhost login crm --caller ann`");
    assert!(crm.seen.lock().iter().all(|seen| seen.header("authorization").is_empty()));
}

#[tokio::test]
async fn a_callers_own_login_replaces_the_shared_one_without_a_restart() {
    let ((crm, _), files) = (guarded_server().await, Files::new());
    let servers =
        listing(&files, &json!({ "crm": { "url": format!("{}/mcp", crm.origin), "oauth": { "shared": true } } }));
    let flags = ["--mcp-config", &servers, "--login-folder", &files.path("logins")];
    log_in(&flags, "shared").await;
    let tokens = ["--token-file", &files.write("tokens", "ann a"), "--allow-mcp=*"];
    let server = Server::start(&[&flags[..], &tokens].concat()).await;
    let (session, source) =
        (open(&server.client_with("a").await).await, "text((await tools.crm__me()).structuredContent[0])");
    assert_eq!(said(&session, source).await, "shared");
    log_in(&[&flags[..], &["--caller=ann"]].concat(), "ann").await;
    assert_eq!(said(&session, source).await, "ann");
}

#[tokio::test]
async fn the_logins_of_every_version_are_renewed() {
    for stored in [include_str!("../fixtures/login-v1.json"), include_str!("../fixtures/login-v2.json")] {
        let ((crm, _), files) = (guarded_server().await, Files::new());
        let servers = listing(&files, &json!({ "crm": { "url": format!("{}/mcp", crm.origin) } }));
        let flags = ["--mcp-config", &servers, "--login-folder", &files.path("logins")];
        // This gives the file its name.
        log_in(&flags, "other").await;
        let mut login: Value = serde_json::from_str(&stored.replace("http://127.0.0.1:8123", &crm.origin)).unwrap();
        login["token_received_at"] = 1.into();
        std::fs::write(login_file(&files), login.to_string()).unwrap();

        // Version 1 knew no scopes in a file's name.
        let scopes = login["version"].is_null().then_some("read");
        listing(&files, &json!({ "crm": { "url": format!("{}/mcp", crm.origin), "scopes": scopes } }));
        let server = Server::start(&flags).await;
        assert_eq!(
            said(&open(&server.client().await).await, "(await tools.crm__me()).structuredContent[0]").await,
            "ann"
        );
        assert!(crm.seen.lock().iter().any(|seen| seen.field("refresh_token") == "ann"));
        assert_has(std::fs::read_to_string(login_file(&files)).unwrap(), r#""version":2"#);
    }
}

pub fn login_file(files: &Files) -> std::path::PathBuf {
    let mut paths = std::fs::read_dir(files.path("logins")).unwrap().map(|file| file.unwrap().path());
    paths.find(|path| path.extension().unwrap() == "json").unwrap()
}
