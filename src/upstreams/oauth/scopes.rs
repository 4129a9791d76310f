//! The scopes that a server asks for when it turns a request away.

use hyper::{HeaderMap, StatusCode, header::WWW_AUTHENTICATE};
use rmcp::transport::auth::WWWAuthenticateParams;

/// The server chooses them, and they end up in a file and in messages.
const MOST_SCOPES: usize = 64;
const SCOPE_BYTES: usize = 256;

/// All the challenges of an answer, as one header. `None` if it has none.
pub fn challenge_in(headers: &HeaderMap) -> Option<String> {
    let each: Vec<_> = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok()).collect();
    (!each.is_empty()).then(|| each.join(", "))
}

/// `None` unless the answer says `insufficient_scope`. It need not say which scopes would do.
pub fn missing_scopes(response: &reqwest::Response) -> Option<Vec<String>> {
    if response.status() != StatusCode::FORBIDDEN {
        return None;
    }
    let challenge = WWWAuthenticateParams::parse(&challenge_in(response.headers())?, response.url());
    let named = challenge.scope.as_deref().unwrap_or_default().split_whitespace();
    let is_sound = |scope: &&str| scope.len() <= SCOPE_BYTES && scope.bytes().all(|byte| byte.is_ascii_graphic());
    let scopes = named.filter(is_sound).take(MOST_SCOPES).map(String::from).collect();
    challenge.is_insufficient_scope().then_some(scopes)
}

/// Adds the scopes that `all` lacks.
pub fn add(all: &mut Vec<String>, more: &[String]) {
    for scope in more {
        if !all.contains(scope) {
            all.push(scope.clone());
        }
    }
}

/// As [`add`], for scopes that a server has chosen. Says whether any was new.
pub fn add_wanted(all: &mut Vec<String>, more: &[String]) -> bool {
    let before = all.len();
    add(all, more);
    all.truncate(MOST_SCOPES.max(before));
    all.len() > before
}
