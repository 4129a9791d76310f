//! Providers that are found in other ways than the usual one, and that bend the rules.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use axum::response::Response;
use serde_json::{Value, json};

use crate::{
    mcp::{listing, open},
    oauth::{log_in, login_file},
    support::{
        BINARY, Files, Server, assert_has, cellhost, finish, said,
        web::{FakeWeb, Seen, api_entry, json_response, response},
    },
};

fn metadata(seen: &Seen) -> Response {
    let origin = seen.origin();
    json_response(
        200,
        json!({
            "issuer": origin, "authorization_endpoint": format!("{origin}/login"),
            "token_endpoint": format!("{origin}/token"), "registration_endpoint": format!("{origin}/register"),
        }),
    )
}

/// The code stands for the scopes that were asked for.
fn approval(seen: &Seen) -> Response {
    let code = seen.field("scope").replace(' ', "+");
    response(
        302,
        &[("location", &format!("{}?code={code}&state={}", seen.field("redirect_uri"), seen.field("state")))],
        "",
    )
}

fn mcp_reply(seen: &Seen) -> Response {
    let id = serde_json::from_str::<Value>(&seen.body).unwrap_or_default()["id"].take();
    let result = json!({ "tools": [{ "name": "write" }], "structuredContent": "done" });
    json_response(200, json!({ "jsonrpc": "2.0", "id": id, "result": result }))
}

#[tokio::test]
async fn a_registered_secret_is_kept_and_a_login_outlives_missing_metadata() {
    let (has_metadata, issued) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicU64::new(0)));
    let (publishes, count) = (has_metadata.clone(), issued.clone());
    let crm = FakeWeb::start(move |seen| match seen.route() {
        "GET /.well-known/oauth-authorization-server" if publishes.load(SeqCst) => metadata(seen),
        "POST /register" => json_response(201, json!({ "client_id": "c", "client_secret": "s", "redirect_uris": [] })),
        "GET /login" => approval(seen),
        "POST /token" if seen.header("authorization") == "Basic Yzpz" => {
            let token = format!("token-{}", count.fetch_add(1, SeqCst) + 1);
            json_response(200, json!({ "access_token": token, "expires_in": "3599", "refresh_token": "again" }))
        }
        "POST /token" => json_response(401, json!({ "error": "invalid_client" })),
        "POST /mcp" if seen.header("authorization") == format!("Bearer token-{}", count.load(SeqCst)) => {
            mcp_reply(seen)
        }
        route => json_response(if route == "POST /mcp" { 401 } else { 404 }, "{}"),
    });
    let (crm, files) = (crm.await, Files::new());
    let servers = listing(&files, &json!({ "crm": { "url": format!("{}/mcp", crm.origin) } }));
    let flags = ["--mcp-config", &servers, "--login-folder", &files.path("logins")];
    log_in(&flags, "ann").await;
    let script = "(await tools.crm__write()).structuredContent";

    has_metadata.store(false, SeqCst);
    issued.fetch_add(1, SeqCst);
    let server = Server::start(&flags).await;
    let session = open(&server.client().await).await;
    assert_eq!(said(&session, script).await, "done");

    // The first version needs the metadata to renew its token.
    let mut login: Value = serde_json::from_slice(&std::fs::read(login_file(&files)).unwrap()).unwrap();
    login["refresh_url"].take();
    std::fs::write(login_file(&files), login.to_string()).unwrap();
    issued.fetch_add(1, SeqCst);
    assert_has(said(&session, script).await, "not available");
    has_metadata.store(true, SeqCst);
    crate::support::eventually(async || said(&session, script).await == "done").await;
}

#[tokio::test]
async fn a_posts_challenge_names_the_metadata_and_the_scopes_and_a_new_login_adds_to_them() {
    let crm = FakeWeb::start(|seen| {
        let challenge = |status, rest: &str| {
            let challenge = format!(r#"Bearer resource_metadata="{}/about", {rest}"#, seen.origin());
            response(status, &[("www-authenticate", &challenge)], "")
        };
        let scopes = seen.header("authorization");
        match seen.route() {
            "GET /about" => {
                json_response(200, json!({ "resource": seen.origin(), "authorization_servers": [seen.origin()] }))
            }
            "GET /.well-known/oauth-authorization-server" => metadata(seen),
            "GET /login" => approval(seen),
            "POST /token" => json_response(200, json!({ "access_token": seen.field("code") + &seen.field("scope") })),
            "POST /mcp" if !scopes.contains("read") => challenge(401, r#"scope="read""#),
            "POST /mcp" if seen.body.contains("tools/call") && !scopes.contains("change") => {
                challenge(403, r#"error="insufficient_scope", scope="change""#)
            }
            "POST /mcp" => mcp_reply(seen),
            _ => json_response(405, "{}"),
        }
    });
    let (crm, files) = (crm.await, Files::new());
    let entry = |oauth| json!({ "url": format!("{}/mcp", crm.origin), "oauth": oauth });
    let service = entry(json!({ "grant": "client_credentials", "client_id": "c", "client_secret": "s" }));
    let servers = listing(&files, &json!({ "crm": entry(json!({ "client_id": "c" })), "bot": service }));
    let flags = ["--mcp-config", &servers, "--login-folder", &files.path("logins")];
    log_in(&flags, "ann").await;
    let server = Server::start(&flags).await;
    let session = open(&server.client().await).await;
    let script =
        "await tools.crm__write().then(result => result.structuredContent, error => error.delivery + error.message)";
    let told = said(&session, script).await;
    assert!(
        told.starts_with("not_sent") && told.contains("needs the scope change; run `cellhost login crm`"),
        "{told}"
    );
    log_in(&flags, "ann").await;
    assert_eq!(said(&session, script).await, "done");
    assert_eq!(said(&session, &script.replace("crm", "bot")).await, "done");
}

#[tokio::test]
async fn a_service_finds_its_provider_once_the_metadata_is_back() {
    let has_metadata = Arc::new(AtomicBool::new(false));
    let (publishes, provider) = (has_metadata.clone(), provider().await);
    let issuer = provider.origin.clone();
    let crm = FakeWeb::start(move |seen| match seen.route() {
        "GET /.well-known/oauth-protected-resource" if publishes.load(SeqCst) => {
            json_response(200, json!({ "resource": seen.origin(), "authorization_servers": [issuer] }))
        }
        "POST /" if !seen.header("authorization").is_empty() => mcp_reply(seen),
        _ => json_response(404, "{}"),
    });
    let (crm, files) = (crm.await, Files::new());
    let oauth = json!({ "grant": "client_credentials", "client_id": "c", "client_secret": "s" });
    let servers = listing(&files, &json!({ "crm": { "url": crm.origin, "oauth": oauth } }));
    let server = Server::start(&["--mcp-config", &servers]).await;
    let session = open(&server.client().await).await;
    assert_eq!(said(&session, "ALL_TOOLS.length").await, "0");
    has_metadata.store(true, SeqCst);
    crate::support::eventually(async || said(&session, "ALL_TOOLS.length").await == "1").await;
}

/// It takes a client's secret only in the body. A token repeats what it was asked for.
async fn provider() -> FakeWeb {
    FakeWeb::start(|seen| match seen.route() {
        "GET /.well-known/openid-configuration" => metadata(seen),
        "GET /login" => approval(seen),
        "POST /token" if seen.field("client_secret") == "s" => {
            let asked = ["code", "scope", "audience", "resource"].map(|name| seen.field(name)).join("|");
            json_response(200, json!({ "access_token": asked, "expires_in": 3599.5 }))
        }
        "POST /token" => json_response(400, json!({ "error": "invalid_client" })),
        _ => json_response(404, "{}"),
    })
    .await
}

#[tokio::test]
async fn an_apis_description_or_its_entry_names_its_provider() {
    let api = FakeWeb::start(|seen| json_response(if seen.route() == "GET /me" { 200 } else { 404 }, "7"));
    let (api, provider) = (api.await, provider().await);
    let [login, token, about] =
        ["login", "token", ".well-known/openid-configuration"].map(|path| format!("{}/{path}", provider.origin));
    let flow = json!({ "authorizationUrl": login, "tokenUrl": token });
    let flows = json!({ "type": "oauth2", "flows": { "authorizationCode": flow, "clientCredentials": flow } });
    let service = |mut oauth: Value| {
        oauth["grant"] = "client_credentials".into();
        oauth
    };
    for (scheme, mut oauth, expected) in [
        (&flows, json!({}), "all me|||".to_owned()),
        (&flows, service(json!({ "audience": "shop" })), "|all|shop|".into()),
        (&json!({ "type": "openIdConnect", "openIdConnectUrl": about }), json!({}), "all me|||".into()),
        (&json!({}), service(json!({ "issuer": provider.origin })), "|||".into()),
        (&json!({}), service(json!({ "token_url": token })), format!("|||{}/", api.origin)),
        (&json!({}), service(json!({ "token_url": token, "resource": false, "scopes": "a b" })), "|a b||".into()),
        (&json!({}), json!({ "token_url": token, "authorization_url": login, "resource": "urn:x" }), "|||urn:x".into()),
    ] {
        let files = Files::new();
        let paths = json!({ "/me": { "get": { "security": [{ "main": ["all", "me"] }] }, "put": {} } });
        let components = json!({ "securitySchemes": { "key": { "type": "apiKey" }, "main": scheme } });
        let description = json!({ "paths": paths, "security": [{ "main": ["all"] }], "components": components });
        let mut entry = api_entry(&files, &api, description);
        (oauth["client_id"], oauth["client_secret"]) = ("c".into(), "s".into());
        entry["oauth"] = oauth.clone();
        let flags =
            ["--mcp-config", &listing(&files, &json!({ "crm": entry })), "--login-folder", &files.path("logins")];
        let before = provider.count("POST /token");
        if oauth["grant"].is_null() {
            log_in(&flags, "ann").await;
        }
        let server = Server::start(&flags).await;
        assert_eq!(
            said(&open(&server.client().await).await, "await tools.crm__get_me(); await tools.crm__get_me()").await,
            "7"
        );
        assert_eq!(api.last().header("authorization"), format!("Bearer {expected}"));
        assert_eq!(provider.count("POST /token") - before, 2, "first with Basic, and then in the body");
    }
}

#[tokio::test]
async fn entries_with_one_url_and_other_scopes_have_other_logins() {
    let api =
        FakeWeb::start(|seen| json_response(if seen.header("authorization").is_empty() { 401 } else { 200 }, "7"));
    let (api, provider, files) = (api.await, provider().await, Files::new());
    let entry = |scopes: &str| {
        let mut entry = api_entry(&files, &api, json!({ "paths": { "/me": { "get": {} } } }));
        entry["oauth"] = json!({ "issuer": provider.origin, "client_id": "c", "client_secret": "s", "scopes": scopes });
        entry
    };
    let servers =
        listing(&files, &json!({ "crm": entry("read write"), "same": entry("write read"), "less": entry("read") }));
    let flags = ["--mcp-config", &servers, "--login-folder", &files.path("logins")];
    log_in(&flags, "ann").await;
    let server = Server::start(&flags).await;
    let session = open(&server.client().await).await;
    assert_eq!(said(&session, "await tools.crm__get_me() + await tools.same__get_me()").await, "14");
    assert_has(said(&session, "await tools.less__get_me()").await, "run `cellhost login less`");
}

#[tokio::test]
async fn the_doctor_tries_an_apis_client() {
    let (api, provider, files) = (FakeWeb::start(|_| json_response(404, "{}")).await, provider().await, Files::new());
    for (secret, expected) in [("s", "crm: 0 tools"), ("wrong", "HTTP 400 Bad Request invalid_client")] {
        let mut entry = api_entry(&files, &api, json!({}));
        entry["oauth"] = json!({ "grant": "client_credentials", "issuer": provider.origin, "client_id": "c", "client_secret": secret });
        let servers = listing(&files, &json!({ "crm": entry }));
        assert_has(finish(cellhost().args(["doctor", "--mcp-config", &servers]), "").await.1, expected);
    }
}

#[tokio::test]
async fn a_login_to_an_api_without_a_provider_says_what_to_set() {
    let (api, files) = (FakeWeb::start(|_| json_response(404, "{}")).await, Files::new());
    let servers = listing(&files, &json!({ "crm": api_entry(&files, &api, json!({})) }));
    let flags = ["login", "crm", "--mcp-config", &servers, "--login-folder", &files.path("logins")];
    let (status, page, problem) = finish(cellhost().args(flags), "").await;
    assert!(status != 0 && page.is_empty() && problem.contains("oauth.issuer"), "{page}{problem}");
}

/// Every name here is reached through the proxy, which plays all the servers, so nothing else is ever contacted.
#[tokio::test]
async fn a_provider_at_a_private_address_must_be_named() {
    let proxy = FakeWeb::start(|seen| {
        let provider = if seen.header("host") == "10.0.0.1" { seen.origin() } else { "http://10.0.0.2".into() };
        let (method, path) = seen.route().split_once(&format!(" {}", seen.origin())).unwrap();
        match (method, path) {
            ("GET", "/.well-known/oauth-protected-resource") => {
                json_response(200, json!({ "resource": seen.origin(), "authorization_servers": [provider] }))
            }
            ("GET", "/.well-known/oauth-authorization-server") => metadata(seen),
            ("POST", "/token") => json_response(200, json!({ "access_token": "a token" })),
            ("POST", "/") if !seen.header("authorization").is_empty() => mcp_reply(seen),
            _ => json_response(401, "{}"),
        }
    });
    let (proxy, files) = (proxy.await, Files::new());
    for (url, issuer, expected) in [
        ("http://crm.invalid", None, "name it in the entry's oauth.issuer"),
        ("http://crm.invalid", Some("http://10.0.0.2"), "crm: 1 tools"),
        ("http://10.0.0.1", None, "crm: 1 tools"),
    ] {
        let oauth = json!({ "grant": "client_credentials", "client_id": "c", "client_secret": "s", "issuer": issuer });
        let servers = listing(&files, &json!({ "crm": { "url": url, "oauth": oauth } }));
        let mut doctor = cellhost();
        crate::api_requests::behind_proxy(&mut doctor, &proxy).args(["doctor", "--mcp-config", &servers]);
        assert_has(finish(&mut doctor, "").await.1, expected);
        assert_eq!(proxy.count("GET http://10.0.0.2") > 0, expected == "crm: 1 tools");
    }
}

/// The host gets an `/etc/hosts` of its own, in which a company's names are on loopback.
#[tokio::test]
#[ignore = "needs bubblewrap"]
async fn a_name_that_the_operator_wrote_may_resolve_to_a_private_address() {
    let web = FakeWeb::start(|seen| match seen.route() {
        "GET /.well-known/oauth-protected-resource" => {
            let provider = seen.origin().replace("shop.", "login.");
            json_response(200, json!({ "resource": seen.origin(), "authorization_servers": [provider] }))
        }
        "GET /.well-known/oauth-authorization-server" => metadata(seen),
        "POST /token" => json_response(200, json!({ "access_token": "a token" })),
        "POST /" if !seen.header("authorization").is_empty() => mcp_reply(seen),
        _ => json_response(401, "{}"),
    });
    let (web, files) = (web.await, Files::new());
    let hosts = files.write("hosts", "127.0.0.1 crm.corp.test shop.corp.test login.corp.test\n");
    let url_of = |name| web.origin.replace("127.0.0.1", &format!("{name}.corp.test"));
    for (name, issuer, expected) in [
        ("crm", None, "crm: 1 tools"),
        ("shop", None, "name it in the entry's oauth.issuer"),
        ("shop", Some(url_of("login")), "crm: 1 tools"),
    ] {
        let oauth = json!({ "grant": "client_credentials", "client_id": "c", "client_secret": "s", "issuer": issuer });
        let servers = listing(&files, &json!({ "crm": { "url": url_of(name), "oauth": oauth } }));
        let mut doctor = tokio::process::Command::new("bwrap");
        doctor.args(["--dev-bind", "/", "/", "--ro-bind", &hosts, "/etc/hosts", "--unshare-user", "--die-with-parent"]);
        doctor.args([BINARY, "doctor", "--mcp-config", &servers]).env("no_proxy", "*").env("NO_PROXY", "*");
        assert_has(finish(&mut doctor, "").await.1, expected);
        let has_reached_provider = web.seen.lock().iter().any(|seen| seen.header("host").starts_with("login."));
        assert_eq!(has_reached_provider, issuer.is_some());
    }
}
