//! Which session a request without a handshake is for. Such requests share a session only if they name it.

use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use super::{handler::RequestMeta, http_sessions::ClientKey};

const NOT_AN_ID: &str = "session must be an id that exec has returned; leave it out to begin a new session";

/// The parts of a `tools/call` that name a session. The script is not copied.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    method: String,
    params: Params,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Params {
    name: String,
    arguments: Arguments,
    request_state: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    session: Value,
    cell_id: Value,
}

/// `issuer_of` finds the session that has issued a cell's id or a question's token. It notes in `meta` what the model
/// must be told.
pub fn key_of(body: &[u8], meta: &mut RequestMeta, issuer_of: impl FnOnce(&str) -> Option<ClientKey>) -> ClientKey {
    let credentials = meta.credentials.digest();
    let scriptless = ClientKey::Named(credentials, String::new());
    meta.takes_session = true;
    let Message { method, params } = serde_json::from_slice(body).unwrap_or_default();
    let Params { name, arguments: Arguments { session, cell_id }, request_state } = params;
    let is_exec = method == "tools/call" && name == "exec";
    let is_new = is_exec && (session.is_null() || session == "");
    let key = match (request_state.as_deref(), session.as_str().and_then(|id| Uuid::try_parse(id).ok())) {
        (Some(token), _) => issuer_of(token),
        _ if !is_exec => cell_id.as_str().and_then(issuer_of),
        _ if is_new => Some(ClientKey::Handle(credentials, Uuid::new_v4().simple().to_string())),
        (None, Some(id)) => Some(ClientKey::Handle(credentials, id.simple().to_string())),
        // Two models that made a name up would share a store.
        (None, None) => {
            meta.problem = Some(NOT_AN_ID);
            None
        }
    };
    if let Some(ClientKey::Handle(_, id)) = key.as_ref().filter(|_| is_new) {
        meta.new_session = Some(id.clone());
    }
    key.unwrap_or(scriptless)
}
