//! Logins, renewals and client credentials with a real identity provider, Debian's Glewlwyd. The server behind them is
//! a second cellhost, which takes that provider's JWTs.

use std::process::Stdio;

use serde_json::{Value, json};
use sqlx::{ConnectOptions, sqlite::SqliteConnectOptions};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{
    mcp::{listing, open},
    oauth::login_file,
    support::{Files, Server, assert_has, cellhost, eventually, finish, free_port, said, soon, web::http_client},
};

const TABLES: &str = "/usr/share/dbconfig-common/data/glewlwyd/install/sqlite3";

struct Glewlwyd {
    api: String,
    /// Its one user is the admin.
    cookie: String,
    _process: Child,
}

impl Glewlwyd {
    async fn start(files: &Files) -> Self {
        let (database, port) = (files.path("provider.db"), free_port());
        let mut tables =
            SqliteConnectOptions::new().filename(&database).create_if_missing(true).connect().await.unwrap();
        sqlx::raw_sql(sqlx::AssertSqlSafe(std::fs::read_to_string(TABLES).unwrap()))
            .execute(&mut tables)
            .await
            .unwrap();
        let config = format!(
            r#"port={port}
            bind_address="127.0.0.1"
            external_url="http://127.0.0.1:{port}"
            login_url="login.html"
            api_prefix="api"
            cookie_secure=0
            log_mode="console"
            log_level="ERROR"
            user_module_path="/usr/lib/glewlwyd/user"
            client_module_path="/usr/lib/glewlwyd/client"
            user_auth_scheme_module_path="/usr/lib/glewlwyd/scheme"
            plugin_module_path="/usr/lib/glewlwyd/plugin"
            database={{ type="sqlite3"; path="{database}"; }};"#
        );
        let config = files.write("provider.conf", config);
        let process = Command::new("glewlwyd").args(["--config-file", &config]).kill_on_drop(true).spawn().unwrap();
        let mut provider =
            Self { api: format!("http://127.0.0.1:{port}/api"), cookie: String::new(), _process: process };
        eventually(async || tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        let session = provider.send("POST", "auth", json!({ "username": "admin", "password": "password" })).await;
        provider.cookie = session.headers()["set-cookie"].to_str().unwrap().split(';').next().unwrap().into();
        provider
    }

    async fn send(&self, method: &str, path: &str, body: Value) -> reqwest::Response {
        let request = http_client().request(method.parse().unwrap(), format!("{}/{path}", self.api));
        let request = request.header("cookie", &self.cookie).header("content-type", "application/json");
        let response = request.body(body.to_string()).send().await.unwrap();
        assert!(response.status().is_success(), "{path}: {:?}", response.text().await);
        response
    }

    /// Tokens are for `resource`, a refresh token is good once, and clients may register themselves. Returns the issuer.
    async fn set_up(&self, resource: &str) -> String {
        let issuer = format!("{}/oidc", self.api);
        let key = finish(Command::new("openssl").args(["genrsa", "2048"]), "").await.1;
        let public_key = finish(Command::new("openssl").args(["rsa", "-pubout"]), &key).await.1;
        let parameters = json!({
            "iss": issuer, "jwt-type": "rsa", "jwt-key-size": "256", "key": key, "cert": public_key,
            "access-token-duration": 4, "refresh-token-duration": 3600, "code-duration": 600,
            "refresh-token-one-use": "always", "allow-non-oidc": true, "oauth-as-iss-id": true, "jwks-show": true,
            "auth-type-code-enabled": true, "auth-type-client-enabled": true, "auth-type-refresh-enabled": true,
            "auth-type-token-enabled": false, "auth-type-none-enabled": false, "auth-type-password-enabled": false,
            "auth-type-id-token-enabled": true, "pkce-allowed": true, "pkce-required": true,
            "register-client-allowed": true, "register-client-auth-scope": [], "register-client-credentials-scope": [],
            "resource-allowed": true, "resource-scope": { "g_profile": [resource] },
        });
        self.send("POST", "mod/plugin", json!({ "module": "oidc", "name": "oidc", "parameters": parameters })).await;
        issuer
    }

    /// Plays the browser of a user who is signed in, and who agrees.
    async fn log_in(&self, name: &str, flags: &[&str]) {
        let mut login =
            cellhost().args(["login", name]).args(flags).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let page = soon(BufReader::new(login.stdout.take().unwrap()).lines().next_line()).await.unwrap().unwrap();
        let asked: std::collections::HashMap<_, _> =
            url::Url::parse(&page).unwrap().query_pairs().into_owned().collect();
        self.send("PUT", &format!("auth/grant/{}", asked["client_id"]), json!({ "scope": asked["scope"] })).await;
        let arrived =
            http_client().get(format!("{page}&g_continue")).header("cookie", &self.cookie).send().await.unwrap();
        assert_has(arrived.url(), "/callback?");
        assert!(soon(login.wait()).await.unwrap().success());
    }
}

#[tokio::test]
#[ignore = "needs Glewlwyd and OpenSSL"]
async fn a_real_provider_serves_logins_renewals_and_services() {
    let files = Files::new();
    let (provider, address, callback_port) =
        (Glewlwyd::start(&files).await, format!("127.0.0.1:{}", free_port()), free_port());
    let url = format!("http://{address}/mcp");
    let issuer = provider.set_up(&url).await;
    // Its secret has characters that Basic and a form both encode.
    let (id, secret) = ("reports", "hush+hush/=");
    let client = json!({
        "client_id": id, "password": secret, "confidential": true, "enabled": true, "scope": ["g_profile"],
        "redirect_uri": [format!("http://127.0.0.1:{callback_port}/callback")],
        "authorization_type": ["code", "refresh_token", "client_credentials"],
        "token_endpoint_auth_method": ["client_secret_basic", "client_secret_post"],
    });
    provider.send("POST", "client", client).await;
    let guard = ["--jwt-issuer", &issuer, "--jwt-audience", &url, "--jwt-caller-claim=client_id"];
    let _guarded = Server::start(&[&["--mcp-listen", &address, "--mcp-url", &url], &guard[..]].concat()).await;

    for mut oauth in [
        json!({}),
        json!({ "client_id": id, "client_secret": secret, "callback_port": callback_port }),
        json!({ "client_id": id, "client_secret": secret, "grant": "client_credentials" }),
    ] {
        let own = Files::new();
        oauth["scopes"] = "g_profile".into();
        let servers = listing(&own, &json!({ "inner": { "url": url, "oauth": oauth } }));
        let flags = ["--mcp-config", &servers, "--login-folder", &own.path("logins")];
        let is_login = oauth["grant"].is_null();
        if is_login {
            provider.log_in("inner", &flags).await;
        }
        let stored = || std::fs::read(login_file(&own)).unwrap();
        let hosts = [Server::start(&flags).await, Server::start(&flags).await];
        let sessions = [open(&hosts[0].client().await).await, open(&hosts[1].client().await).await];
        let call_from_both = async || {
            let source = "(await tools.inner__exec({ source: '6 * 7' })).content[0].text";
            let told = tokio::join!(said(&sessions[0], source), said(&sessions[1], source));
            assert_eq!(<[String; 2]>::from(told), ["42"; 2], "{oauth}");
        };
        call_from_both().await;
        // Two hosts share the login, and its second renewal shows that the first was saved.
        for _ in 0..if is_login { 2 } else { 0 } {
            let earlier = stored();
            eventually(async || (call_from_both().await, stored() != earlier).1).await;
        }
    }
}
