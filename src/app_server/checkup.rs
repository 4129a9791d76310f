//! Asks a Codex that has started whether it could run a turn, so that the operator learns why not.

use std::env;

use serde_json::{Value, json};

use super::{
    connection::{Connection, RpcError},
    message::first_line,
};

/// Any other code means that this Codex has no such method, or cannot answer just now.
const INTERNAL_ERROR: i64 = -32603;

#[derive(Clone, Copy)]
pub struct Scope {
    pub shares_our_variables: bool,
    /// Turns may run commands or write files.
    pub needs_sandbox: bool,
}

/// Each problem is a sentence for the operator. No turn is involved, so Codex's own words are safe to show.
pub async fn problems(codex: &Connection, scope: Scope) -> Vec<String> {
    let config = match codex.config().await {
        Ok(config) => config,
        Err(RpcError::Rejected(rejection)) => return rejection.config_problem().into_iter().collect(),
        Err(_) => return Vec::new(),
    };
    let sandbox = if scope.needs_sandbox { broken_sandbox(codex).await } else { None };
    missing_credentials(codex, &config, scope).await.into_iter().chain(sandbox).collect()
}

async fn missing_credentials(codex: &Connection, config: &Value, scope: Scope) -> Option<String> {
    let provider = config["model_provider"].as_str().unwrap_or("openai");
    if let Some(key) = config["model_providers"][provider]["env_key"].as_str() {
        let is_missing = scope.shares_our_variables && env::var_os(key).is_none_or(|value| value.is_empty());
        return is_missing.then(|| format!("Codex's model provider {provider:?} needs a key in the variable {key}"));
    }
    let account = codex.request::<Value>("account/read", json!({})).await.ok()?;
    (account["requiresOpenaiAuth"] == true && account["account"].is_null())
        .then(|| "Codex is not logged in; run `codex login` with the same CODEX_HOME".into())
}

async fn broken_sandbox(codex: &Connection) -> Option<String> {
    let trial = json!({ "command": ["true"], "cwd": "/", "sandboxPolicy": { "type": "readOnly" } });
    let cause = match codex.request::<Value>("command/exec", trial).await {
        Ok(ran) if ran["exitCode"].as_i64()? != 0 => ran["stderr"].as_str().unwrap_or_default().to_owned(),
        Err(RpcError::Rejected(rejection)) if rejection.code == INTERNAL_ERROR => rejection.message,
        _ => return None,
    };
    Some(format!(
        "Codex's sandbox does not start, so its shell and its patches will fail: {}. It needs bubblewrap and user \
         namespaces, which a container's default seccomp profile denies; see \"Codex's shell in a container\" in \
         the page on operations",
        first_line(&cause)
    ))
}
